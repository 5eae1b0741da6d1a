"""Group relative policy optimisation (Shao et al. 2024).

The advantage is the reward, standardised within its group, and the KL penalty is a loss of its own.
Standardising multiplies β by the rewards' deviation, so the optimum is p at another β.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gamrl_ray.models.model import Scores
from gamrl_ray.options import option
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.rollouts import Rollouts, clipped_surrogate


@dataclass(frozen=True)
class Grpo(Rollouts):
    aims_at_target = False

    clip: float = option(0.2, "how far from 1 a token's ratio may move on one batch", least=0)

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        rewards = self.by_group(samples.reward)
        centred = rewards - rewards.mean(1, keepdim=True)
        advantages = (centred / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        # On the policy's own samples this has the exact gradient of KL(π‖prior). The paper's
        # estimator has that of the other direction, whose optimum is off the frontier.
        penalty = (scores.tokens.sum(0) - samples.prior_tokens.sum(1)).square().mean() / 2
        return clipped_surrogate(samples, scores, advantages, self.clip) + samples.kl_coef * penalty
