"""f-DPG (Go et al. 2023), which descends any f-divergence between π and p.

    ∇ D_f(π‖p) = -E_q [π(x)/q(x) · (-f′(π(x)/p(x)) - b) · ∇log π(x)]

The baseline b is a running mean of -f′ under π, taken over earlier batches.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn.functional import logsigmoid

from gamrl_ray.algorithms.base import Minibatch, OffPolicy, SwapTest, from_both, require_positive
from gamrl_ray.algorithms.problem import Traits
from gamrl_ray.algorithms.training import Training
from gamrl_ray.options import option

Divergence = Literal["jensen_shannon", "forward_kl", "reverse_kl", "total_variation"]
# f′(t), from log t.
DERIVATIVES: dict[Divergence, Callable[[Tensor], Tensor]] = {
    "jensen_shannon": lambda log_t: math.log(2) + logsigmoid(log_t),
    "forward_kl": lambda log_t: -(-log_t).exp(),
    "reverse_kl": lambda log_t: log_t + 1,
    "total_variation": lambda log_t: log_t.sign() / 2,
}
MEMORY = 0.9


def rewards(
    divergence: Divergence, log_policy: Tensor, samples: Minibatch
) -> tuple[Tensor, Tensor]:
    """-f′(π/p), and the importance weight that takes the samples to π."""
    log_policy = log_policy.detach()
    reward = -DERIVATIVES[divergence](log_policy - samples.log_target)
    return reward, (log_policy - samples.log_source).exp()


@dataclass(frozen=True)
class FDpg(OffPolicy):
    # Weights of π/q are only sound while π stays near q, hence small steps and constant swaps.
    lr: float = option(5e-3, "learning rate")
    swap_test: SwapTest = option("always", "what must improve for π to become the proposal")
    divergence: Divergence = option("jensen_shannon", "the divergence that f_dpg descends")

    def check(self, traits: Traits) -> None:
        require_positive(traits.positive or self.divergence != "reverse_kl", "reverse KL")

    def train(self, training: Training) -> None:
        total: Tensor | float = 0.0
        mass: Tensor | float = 1e-30
        for pool, _ in self.pools(training):
            if self.divergence == "reverse_kl":
                require_positive(pool.log_energy.isfinite().all(), "reverse KL")
            for samples in from_both(training, pool):
                log_policy = training.policy(samples.batch)
                reward, weight = rewards(self.divergence, log_policy, samples)
                training.descend(-(weight * (reward - total / mass) * log_policy).mean())
                total, mass = MEMORY * total + weight @ reward, MEMORY * mass + weight.sum()
