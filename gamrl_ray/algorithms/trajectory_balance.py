"""Trajectory balance (Malkin et al. 2022).

Minimises (log π(x) + log Z - log P(x))², with log Z learned.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gamrl_ray.models.model import Model, Scores
from gamrl_ray.training.loss import LossState, Minibatch
from gamrl_ray.training.off_policy import OffPolicy


@dataclass(frozen=True)
class TrajectoryBalance(OffPolicy):
    def positivity_needed_by(self) -> str:
        return "trajectory_balance"

    def initial_state(self, start: Model) -> LossState:
        """log Z is an offset from each round's estimate, so the scale of P does not matter."""
        return LossState(log_z=nn.Parameter(torch.zeros(())))

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        return (scores.sequences + state.log_z - samples.log_target).square().mean()
