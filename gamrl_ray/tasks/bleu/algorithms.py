"""Fine-tuning algorithms. Each is a weight on ∇log π(ŷ|x), for samples ŷ of π itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray.options import LogRange, Space, Tunable, option


@dataclass(frozen=True)
class Rollout:
    """Each tensor is `[source, sample]`, and carries no gradient."""

    reward: Tensor
    value: Tensor
    # log P(ŷ|x) - log π(ŷ|x), where the algorithm matches a GAM.
    log_weights: Tensor | None = None


@dataclass(frozen=True)
class Reinforce(Tunable):
    """The weight is BLEU(ŷ, y)."""

    lr: float = option(1.5e-4, "learning rate")
    entropy_bonus: float = option(0.0, "reward for each nat of the policy's entropy", least=0)

    def weights(self, rollout: Rollout) -> Tensor:
        return rollout.reward


@dataclass(frozen=True)
class ReinforceValue(Reinforce):
    """BLEU(ŷ, y) - V(x). V reads the policy's encoder, and descends (V(x) - BLEU)²."""

    value_weight: float = option(1.0, "weight of the value function's squared error", least=1e-6)

    def space(self) -> Space:
        return super().space() | {"value_weight": LogRange(0.1, 30.0)}

    def weights(self, rollout: Rollout) -> Tensor:
        return rollout.reward - rollout.value


@dataclass(frozen=True)
class ReinforceLeaveOneOut(Reinforce):
    """BLEU(ŷ, y) less the mean BLEU of the source's other samples."""

    def weights(self, rollout: Rollout) -> Tensor:
        reward = rollout.reward
        return reward - (reward.sum(1, keepdim=True) - reward) / (reward.shape[1] - 1)


@dataclass(frozen=True)
class ConditionalDpg(Reinforce):
    """w / Ẑ(x) - 1 with w = P/π (Korbak et al. 2022). The 1 is a baseline, so π = p is at rest."""

    lr: float = option(1e-4, "learning rate")

    def weights(self, rollout: Rollout) -> Tensor:
        log_weights = rollout.log_weights
        assert log_weights is not None
        has_mass = log_weights.isfinite().any(1, keepdim=True)
        return torch.where(has_mass, log_weights.softmax(1) * log_weights.shape[1] - 1, 0.0)


ALGORITHMS: dict[str, Reinforce] = {
    "reinforce": Reinforce(),
    "reinforce_value": ReinforceValue(),
    "reinforce_loo": ReinforceLeaveOneOut(),
    "dpg_conditional": ConditionalDpg(),
}


def entropy_surrogate(log_probs: Tensor, entropies: Tensor) -> Tensor:
    """From `[sequence, step]`, a sum whose expected gradient is that of the sequence's entropy."""
    later = entropies.sum(1, keepdim=True) - entropies.cumsum(1)
    return (entropies + later.detach() * log_probs).sum(1)
