"""Proximal policy optimisation as RLHF uses it (Ziegler et al. 2019).

Each token is rewarded by -β log(π/prior), and the last also by r. A value head on the policy's
features gives generalised advantage estimates (Schulman et al. 2016).
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from gamrl_ray.models.model import Model, Scores
from gamrl_ray.options import option
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.training.loss import LossState, Minibatch
from gamrl_ray.training.rollouts import Rollouts, clipped_surrogate, drawn_tokens

VALUE_UNITS, MEMORY = 64, 0.9


@dataclass(frozen=True)
class Ppo(Rollouts):
    epochs: int = option(2, "updates on each batch of rollouts", least=1, most=64)
    clip: float = option(0.2, "how far from 1 a token's ratio may move on one batch", least=0)
    gae_lambda: float = option(
        0.95, "1 trusts the returns alone, and 0 the value head", least=0, most=1
    )

    def initial_state(self, start: Model) -> LossState:
        with torch.no_grad():
            units = start.score(Batch.of([[0]]).to(start.device)).features.shape[2]
        output = nn.Linear(VALUE_UNITS, 1)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        total, count = torch.zeros(2, dtype=torch.float64)
        by_position = nn.Parameter(torch.zeros(start.max_length + 1, 1, VALUE_UNITS))
        hidden = nn.Linear(units, VALUE_UNITS)
        return LossState(
            hidden=hidden, by_position=by_position, output=output, total=total, count=count
        )

    def observe(self, samples: Minibatch, scores: Scores, state: Any) -> Point:
        """Rewards are taken from their running mean, so that the scale of P does not matter."""
        state.total = MEMORY * state.total + samples.reward.mean()
        state.count = MEMORY * state.count + 1
        return super().observe(samples, scores, state)

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        counted, features = scores.counted, layer_norm(scores.features, scores.features.shape[2:])
        hidden = state.hidden(features) + state.by_position[: len(counted)]
        values = state.output(hidden.tanh())[..., 0] * counted
        with torch.no_grad():
            # In nats, which is r/β.
            final = ((samples.reward - state.total / state.count) / samples.kl_coef).float()
            is_last = counted & ~pad(counted[1:], (0, 0, 0, 1))
            rewards = samples.prior_tokens.T - drawn_tokens(samples, scores) + final * is_last
            advantages = rewards + pad(values[1:], (0, 0, 0, 1)) - values
            for step in reversed(range(len(advantages) - 1)):
                advantages[step] += self.gae_lambda * advantages[step + 1]
            returns = advantages + values
        value_error = (values - returns).square().sum() / counted.sum()
        return clipped_surrogate(samples, scores, advantages, self.clip) + value_error / 2
