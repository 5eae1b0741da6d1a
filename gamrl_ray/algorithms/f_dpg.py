"""f-DPG (Go et al. 2023), which descends any f-divergence between π and p.

    ∇ D_f(π‖p) = -E_q [π(x)/q(x) · (-f′(π(x)/p(x)) - b) · ∇log π(x)]

The baseline b is a running mean of -f′ under π, taken over earlier batches.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gamrl_ray.models.model import Model, Scores
from gamrl_ray.options import option
from gamrl_ray.results.records import Point
from gamrl_ray.training.loss import LossState, Minibatch, policy_gradient
from gamrl_ray.training.off_policy import OffPolicy, SwapTest

Divergence = Literal["jensen_shannon", "forward_kl", "reverse_kl", "total_variation"]
# f′(t), from log t.
DERIVATIVES: dict[Divergence, Callable[[Tensor], Tensor]] = {
    "jensen_shannon": lambda log_t: math.log(2) + logsigmoid(log_t),
    "forward_kl": lambda log_t: -(-log_t).exp(),
    "reverse_kl": lambda log_t: log_t + 1,
    "total_variation": lambda log_t: log_t.sign() / 2,
}
MEMORY = 0.9


@dataclass(frozen=True)
class FDpg(OffPolicy):
    # Weights of π/q are only sound while π stays near q, hence small steps and constant swaps.
    lr: float = option(5e-3, "learning rate")
    swap_test: SwapTest = option("always", "what must improve for π to become the proposal")
    divergence: Divergence = option("jensen_shannon", "the divergence that f_dpg descends")

    def positivity_needed_by(self) -> str | None:
        return "reverse KL" if self.divergence == "reverse_kl" else None

    def initial_state(self, start: Model) -> LossState:
        total, mass = torch.tensor([0.0, 1e-30], dtype=torch.float64)
        return LossState(total=total, mass=mass, baseline=total.clone())

    def _rewards(self, samples: Minibatch, scores: Scores) -> tuple[Tensor, Tensor]:
        """-f′(π/p), and the importance weight that takes the samples to π."""
        log_policy = scores.sequences.detach()
        reward = -DERIVATIVES[self.divergence](log_policy - samples.log_target)
        return reward, (log_policy - samples.log_source).exp()

    def observe(self, samples: Minibatch, scores: Scores, state: Any) -> Point:
        reward, weight = self._rewards(samples, scores)
        state.baseline = state.total / state.mass
        state.total = MEMORY * state.total + weight @ reward
        state.mass = MEMORY * state.mass + weight.sum()
        return {}

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        reward, weight = self._rewards(samples, scores)
        return policy_gradient(weight * (reward - state.baseline), scores.sequences)
