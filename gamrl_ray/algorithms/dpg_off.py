"""Off-policy distributional policy gradient (Parshakova, Andreoli and Dymetman 2019).

    ∇ CE(p, π) ∝ -E_q [P(x)/q(x) · ∇log π(x)]

Resampling by the weight P/q, and not multiplying by it, spends no update on samples that have none.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gamrl_ray.models.model import Scores
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.off_policy import OffPolicy


@dataclass(frozen=True)
class DpgOff(OffPolicy):
    resamples = "target"

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        return -scores.sequences.mean()
