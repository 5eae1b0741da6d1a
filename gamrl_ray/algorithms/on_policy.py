"""On-policy DPG, and REINFORCE with the energy as its reward."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.models.model import Model, Scores
from gamrl_ray.results.records import Point
from gamrl_ray.training.loss import LossState, Minibatch, policy_gradient
from gamrl_ray.training.on_policy import OnPolicy

MEMORY = 0.95


@dataclass(frozen=True)
class DpgOn(OnPolicy):
    """On-policy DPG: the weight on ∇log π(x) is P(x)/π(x)."""

    aims_at_target = True

    def log_weights(self, samples: Minibatch) -> Tensor:
        return samples.log_energy - samples.log_proposal

    def initial_state(self, start: Model) -> LossState:
        """Weights are divided by their running mean, so that the scale of P does not matter."""
        log_total, count = torch.tensor([-math.inf, 0.0], dtype=torch.float64)
        return LossState(log_total=log_total, count=count)

    def observe(self, samples: Minibatch, scores: Scores, state: Any) -> Point:
        fresh = self.log_weights(samples).logsumexp(0)
        state.log_total = fresh.logaddexp(state.log_total + math.log(MEMORY))
        state.count = MEMORY * state.count + len(samples.batch)
        return {}

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        log_weights = self.log_weights(samples) - state.log_total + state.count.log()
        return policy_gradient(log_weights.exp(), scores.sequences)


@dataclass(frozen=True)
class Reinforce(DpgOn):
    """The weight is the reward P(x). That maximises E_π P, so π collapses onto a few sequences."""

    aims_at_target = False

    def log_weights(self, samples: Minibatch) -> Tensor:
        return samples.log_energy
