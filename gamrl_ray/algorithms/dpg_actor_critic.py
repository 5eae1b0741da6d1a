"""Actor-critic DPG.

The critic learns the mass of all completions of a prefix, as Z(s·a) = Z · q(s·a) · c(s, a). So
c(s, a) is the mean of w = p/q over q's completions, and a Poisson loss, c - w log c, has that mean
as its minimum even where w is 0. The actor's weight on ∇log π(b | s) at each prefix s of a sample
whose next token is a is

    q(b | s) · c(s, b)  +  [b = a] · (w - c(s, a))

The first term pulls π towards the critic's Z(s·b)/Z(s). The second has mean zero when the critic
is right and corrects it when it is wrong, so the expected gradient is always DPG's.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.models.model import Model, Scores, pick
from gamrl_ray.models.network import Network
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.training.loss import LossState, Minibatch
from gamrl_ray.training.off_policy import OffPolicy


@dataclass(frozen=True)
class DpgActorCritic(OffPolicy):
    # The loss needs q token by token, which a user's own prior does not give.
    by_token = True

    def initial_state(self, start: Model) -> LossState:
        network = start.prior if isinstance(start, Twisted) else start
        assert isinstance(network, Network)
        critic = copy.deepcopy(network).requires_grad_().copy().scale_output(0.0).make_trainable()
        critic.position_bias.data.zero_()
        return LossState(critic=critic)

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        proposal = samples.proposal
        assert isinstance(proposal, Model)
        shares = (samples.log_proposal - samples.log_source).exp()
        weights = (samples.log_target - samples.log_source).exp()

        def losses(part: Scores, rows: slice) -> Tensor:
            share, weight = shares[rows] * part.counted, weights[rows] * part.counted
            log_policy, log_values = part.next_tokens, state.critic.logits(part.inputs)
            with torch.no_grad():
                expected = (proposal.next_log_probs(part.inputs) + log_values).exp()
            log_value = pick(log_values, part.targets)
            value = share * log_value.exp()
            surprise = (weight - value).detach()
            actor = share * (expected * log_policy).sum(1) + surprise * pick(
                log_policy, part.targets
            )
            return -actor.sum(0) + (value - weight * log_value).sum(0)

        return scores.in_parts(losses, networks=3).mean()
