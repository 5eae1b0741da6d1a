"""Off-policy distributional policy gradient (Parshakova, Andreoli and Dymetman 2019).

    ∇ CE(p, π) ∝ -E_q [P(x)/q(x) · ∇log π(x)]

Resampling by the weight P/q, and not multiplying by it, spends no update on samples that have none.
"""

from dataclasses import dataclass

from gamrl_ray.algorithms.base import OffPolicy
from gamrl_ray.algorithms.training import Training
from gamrl_ray.energy.pool import Pool


@dataclass(frozen=True)
class DpgOff(OffPolicy):
    def train(self, training: Training) -> None:
        for pool, _ in self.pools(training):
            self.learn_from(training, pool)

    def learn_from(self, training: Training, pool: Pool) -> None:
        for rows in training.minibatches(pool.weights):
            training.descend(-training.policy(pool.batch[rows]).mean())
