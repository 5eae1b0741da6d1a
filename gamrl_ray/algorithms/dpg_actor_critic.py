"""Actor-critic DPG.

The critic learns the mass of all completions of a prefix, as Z(s·a) = Z · q(s·a) · c(s, a). So
c(s, a) is the mean of w = p/q over q's completions, and a Poisson loss, c - w log c, has that mean
as its minimum even where w is 0. The actor's weight on ∇log π(b | s) at each prefix s of a sample
whose next token is a is

    q(b | s) · c(s, b)  +  [b = a] · (w - c(s, a))

The first term pulls π towards the critic's Z(s·b)/Z(s). The second has mean zero when the critic
is right and corrects it when it is wrong, so the expected gradient is always DPG's.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gamrl_ray.algorithms.base import Minibatch, OffPolicy, from_both
from gamrl_ray.algorithms.training import Training
from gamrl_ray.models.network import Network, pick


def actor_critic_losses(
    policy: Network, critic: Network, proposal: Network, samples: Minibatch
) -> tuple[Tensor, Tensor]:
    """The actor's and the critic's loss for each sample."""
    inputs, targets, counted = samples.batch.teacher_forcing()
    log_policy, log_values = policy.next_log_probs(inputs), critic.logits(inputs)
    share = (samples.log_proposal - samples.log_source).exp() * counted
    weight = (samples.log_target - samples.log_source).exp() * counted
    with torch.no_grad():
        expected = (proposal.next_log_probs(inputs) + log_values).exp()
    log_value = pick(log_values, targets)
    value = share * log_value.exp()
    surprise = (weight - value).detach()
    actor = share * (expected * log_policy).sum(1) + surprise * pick(log_policy, targets)
    return -actor.sum(0), (value - weight * log_value).sum(0)


def _total_losses(
    policy: Network, critic: Network, proposal: Network, samples: Minibatch, rows: slice
) -> Tensor:
    part = Minibatch(samples.batch[rows], samples.log_target[rows], samples.log_proposal[rows])
    actor, value = actor_critic_losses(policy, critic, proposal, part)
    return actor + value


@dataclass(frozen=True)
class DpgActorCritic(OffPolicy):
    def train(self, training: Training) -> None:
        self.train_with_critic(training)

    def train_with_critic(self, training: Training) -> Network:
        start = training.problem.start
        critic = start.copy().scale_output(0.0).make_trainable()
        critic.position_bias.data.zero_()
        training.descent.include(critic.parameters())
        # The loss needs q token by token, which a user's own prior does not give.
        for pool, proposal in self.pools(training, by_token=True):
            assert isinstance(proposal, Network)
            for samples in from_both(training, pool):
                work = partial(_total_losses, training.policy, critic, proposal, samples)
                training.descend(critic.in_parts(work, samples.batch, networks=3).mean())
        return critic
