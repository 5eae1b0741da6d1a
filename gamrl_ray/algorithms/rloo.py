"""REINFORCE leave-one-out (Kool et al. 2019; Ahmadian et al. 2024), with a KL penalty.

With R = r - β log(π/prior), the weight on ∇log π(x) is R less the mean R of the group's others.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gamrl_ray.models.model import Scores
from gamrl_ray.training.loss import Minibatch, policy_gradient
from gamrl_ray.training.rollouts import Rollouts


@dataclass(frozen=True)
class Rloo(Rollouts):
    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        # R/β, since Adam takes no notice of the scale.
        returns = self.by_group(samples.log_energy - samples.log_proposal)
        others = (returns.sum(1, keepdim=True) - returns) / (self.group_size - 1)
        # This is 1 until a further epoch has moved the policy.
        ratios = (scores.sequences - samples.log_proposal).exp() if self.epochs > 1 else 1.0
        return policy_gradient(ratios * (returns - others).flatten(), scores.sequences)
