"""Trajectory balance (Malkin et al. 2022).

Minimises (log π(x) + log Z - log P(x))², with log Z learned.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray.algorithms.base import OffPolicy, from_both, require_positive
from gamrl_ray.algorithms.problem import Traits
from gamrl_ray.algorithms.training import Training


def balance_losses(log_policy: Tensor, log_z: Tensor, log_energy: Tensor) -> Tensor:
    return (log_policy + log_z - log_energy).square()


@dataclass(frozen=True)
class TrajectoryBalance(OffPolicy):
    def check(self, traits: Traits) -> None:
        require_positive(traits.positive, "trajectory_balance")

    def train(self, training: Training) -> None:
        # log Z is learned as an offset from each round's estimate, so P's scale does not matter.
        offset = torch.zeros((), device=training.policy.device, requires_grad=True)
        training.descent.include([offset])
        for pool, _ in self.pools(training):
            require_positive(pool.log_energy.isfinite().all(), "trajectory_balance")
            for samples in from_both(training, pool):
                log_policy = training.policy(samples.batch)
                training.descend(balance_losses(log_policy, offset, samples.log_target).mean())
