"""Algorithms for a conditional policy. Each is a weight on ∇log π(ŷ|x), for its own samples."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gamrl_ray.models.model import Scores
from gamrl_ray.options import LogRange, Space, option
from gamrl_ray.results.records import Point
from gamrl_ray.training.loss import LossState, Minibatch, policy_gradient
from gamrl_ray.training.on_policy import Conditional


@dataclass(frozen=True)
class Reinforce(Conditional):
    """The weight is the reward R(ŷ, y)."""

    lr: float = option(1.5e-4, "learning rate")
    entropy_bonus: float = option(0.0, "reward for each nat of the policy's entropy", least=0)

    def weights(self, samples: Minibatch, scores: Any, state: Any) -> Tensor:
        return samples.reward

    def observe(self, samples: Minibatch, scores: Scores, state: Any) -> Point:
        return {"reward": float(samples.reward.mean())}

    def loss(self, samples: Minibatch, scores: Any, state: Any) -> Tensor:
        loss = policy_gradient(self.weights(samples, scores, state), scores.sequences)
        if not self.entropy_bonus:
            return loss
        # A token adds its own entropy, and changes that of the tokens after it.
        entropies, log_probs = scores.entropies.T, scores.tokens.T
        later = entropies.sum(1, keepdim=True) - entropies.cumsum(1)
        return loss - self.entropy_bonus * (entropies + later.detach() * log_probs).sum(1).mean()


@dataclass(frozen=True)
class ReinforceValue(Reinforce):
    """R - V(x). V reads the policy's encoder, and descends (V(x) - R)²."""

    # V starts from nothing, while the policy starts close to where it should end.
    state_speed = 10.0

    value_weight: float = option(1.0, "weight of the value function's squared error", least=1e-6)

    def space(self) -> Space:
        return super().space() | {"value_weight": LogRange(0.1, 30.0)}

    def initial_state(self, start: Any) -> LossState:
        layers = nn.Linear(start.hidden, 64), nn.Tanh(), nn.Linear(64, 1), nn.Sigmoid()
        return LossState(value=nn.Sequential(*layers))

    def weights(self, samples: Minibatch, scores: Any, state: Any) -> Tensor:
        return (samples.by_context(samples.reward) - state.value(scores.summaries)).flatten()

    def observe(self, samples: Minibatch, scores: Scores, state: Any) -> Point:
        error = self.weights(samples, scores, state).square().mean().item()
        return super().observe(samples, scores, state) | {"value_error": error}

    def loss(self, samples: Minibatch, scores: Any, state: Any) -> Tensor:
        error = self.weights(samples, scores, state).square().mean()
        return super().loss(samples, scores, state) + self.value_weight * error


@dataclass(frozen=True)
class ReinforceLeaveOneOut(Reinforce):
    """R less the mean R of the context's other samples."""

    def weights(self, samples: Minibatch, scores: Any, state: Any) -> Tensor:
        reward = samples.by_context(samples.reward)
        return (reward - (reward.sum(1, keepdim=True) - reward) / (reward.shape[1] - 1)).flatten()


@dataclass(frozen=True)
class ConditionalDpg(Reinforce):
    """w / Ẑ(x) - 1 with w = P/π (Korbak et al. 2022). The 1 is a baseline, so π = p is at rest."""

    needs_energy = True

    lr: float = option(1e-4, "learning rate")

    def weights(self, samples: Minibatch, scores: Any, state: Any) -> Tensor:
        log_weights = samples.by_context(samples.log_energy - scores.sequences)
        has_mass = log_weights.isfinite().any(1, keepdim=True)
        weights = log_weights.softmax(1) * log_weights.shape[1] - 1
        return torch.where(has_mass, weights, 0.0).flatten()


ALGORITHMS: dict[str, Reinforce] = {
    "reinforce": Reinforce(),
    "reinforce_value": ReinforceValue(),
    "reinforce_loo": ReinforceLeaveOneOut(),
    "dpg_conditional": ConditionalDpg(),
}
