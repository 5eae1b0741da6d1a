"""The two algorithms that sample from π itself, a fresh batch for each update."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gamrl_ray.algorithms.base import Algorithm
from gamrl_ray.algorithms.training import Training
from gamrl_ray.energy.pool import Pool

MEMORY = 0.95


def weighted_loss(log_policy: Tensor, log_weights: Tensor) -> Tensor:
    return -(log_weights.exp() * log_policy).mean()


@dataclass(frozen=True)
class OnPolicy(Algorithm):
    @abstractmethod
    def log_weights(self, pool: Pool) -> Tensor: ...

    def train(self, training: Training) -> None:
        # Weights are divided by their running mean, so that the scale of P does not matter.
        log_total, count = -math.inf, 0.0
        for _ in training.rounds():
            for _ in range(training.updates_this_round()):
                pool = training.sample(training.policy, training.schedule.batch_size)
                if not pool.ess:
                    training.skip(1)
                    continue
                log_weights = self.log_weights(pool)
                log_total = np.logaddexp(
                    log_total + math.log(MEMORY), log_weights.logsumexp(0).item()
                )
                count = MEMORY * count + len(pool)
                scaled = log_weights - log_total + math.log(count)
                training.descend(weighted_loss(training.policy(pool.batch), scaled))


@dataclass(frozen=True)
class DpgOn(OnPolicy):
    """On-policy DPG: the weight on ∇log π(x) is P(x)/π(x)."""

    aims_at_target = True

    def log_weights(self, pool: Pool) -> Tensor:
        return pool.log_weights


@dataclass(frozen=True)
class Reinforce(OnPolicy):
    """The weight is the reward P(x). That maximises E_π P, so π collapses onto a few sequences."""

    def log_weights(self, pool: Pool) -> Tensor:
        return pool.log_energy
