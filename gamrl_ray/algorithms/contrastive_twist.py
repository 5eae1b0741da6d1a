"""Contrastive twist learning (Zhao et al. 2024).

It descends the mean over t of KL(p(x≤t) ‖ r(x≤t) ψ(x≤t) / Z_t), whose gradient is

    E_{rψ/Z_t} ∇log ψ(x≤t) - E_p ∇log ψ(x≤t)

So ψ comes out right across prefixes, which is what SMC needs in order to resample.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.models.model import Model
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.off_policy import OffPolicy
from gamrl_ray.training.training import Training


@dataclass(frozen=True)
class ContrastiveTwist(OffPolicy):
    by_token = True
    policies = ("twisted",)

    def set_up(self, training: Training) -> None:
        super().set_up(training)
        assert isinstance(training.average, Twisted)
        training.average.is_calibrated = True

    def loss(self, samples: Minibatch, scores: Any, state: Any) -> Tensor:
        assert isinstance(samples.proposal, Model)
        twists = scores.twists
        with torch.no_grad():
            proposed = samples.proposal.score(samples.batch).tokens.cumsum(0)
            # The minibatch follows a mixture, so this first takes it to q.
            to_proposal = samples.log_proposal - samples.log_source
            twisted = (scores.prior_prefixes + twists - proposed + to_proposal).softmax(1)
            target = (samples.log_target - samples.log_source).softmax(0)
        return ((twisted - target) * twists).sum(1).mean()
