"""DPG with a baseline (Korbak et al. 2022).

    ∇ CE(p, π) = -E_q [(p(x) - π(x))/q(x) · ∇log π(x)]

The π term has mean zero, and cancels the noise of the p term as π approaches p.
"""

from dataclasses import dataclass

from torch import Tensor

from gamrl_ray.algorithms.base import Minibatch, OffPolicy, from_both
from gamrl_ray.algorithms.training import Training


def baseline_losses(log_policy: Tensor, samples: Minibatch) -> Tensor:
    target = (samples.log_target - samples.log_source).exp()
    policy = (log_policy.detach() - samples.log_source).exp()
    return -(target - policy) * log_policy


@dataclass(frozen=True)
class DpgBaseline(OffPolicy):
    def train(self, training: Training) -> None:
        for pool, _ in self.pools(training):
            for samples in from_both(training, pool):
                training.descend(baseline_losses(training.policy(samples.batch), samples).mean())
