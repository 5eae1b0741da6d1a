"""DPG with a baseline (Korbak et al. 2022).

    ∇ CE(p, π) = -E_q [(p(x) - π(x))/q(x) · ∇log π(x)]

The π term has mean zero, and cancels the noise of the p term as π approaches p.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gamrl_ray.models.model import Scores
from gamrl_ray.training.loss import Minibatch, policy_gradient
from gamrl_ray.training.off_policy import OffPolicy


@dataclass(frozen=True)
class DpgBaseline(OffPolicy):
    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        target = (samples.log_target - samples.log_source).exp()
        policy = (scores.sequences - samples.log_source).exp()
        return policy_gradient(target - policy, scores.sequences)
