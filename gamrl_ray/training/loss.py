"""What a loss is given."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch

_ABSENT = torch.empty(0)


@dataclass(frozen=True)
class Minibatch:
    """Sequences with a number each, and no gradients. Which fields are set is up to the source."""

    batch: Batch
    # log p(x), normalised by the round's estimate of Z.
    log_target: Tensor = _ABSENT
    # log q(x), of the proposal that drew the round's samples.
    log_proposal: Tensor = _ABSENT
    # Of the distribution that the minibatch follows, after resampling. Weights divide by this.
    log_source: Tensor = _ABSENT
    # log P(x), as the energy gives it.
    log_energy: Tensor = _ABSENT
    reward: Tensor = _ABSENT
    proposal: Sampler | None = None
    # For a reward with a KL penalty: β, and as `[sequence, step]` the log-probabilities of each
    # token under the prior and, if it is no longer the same, under the policy that drew it.
    kl_coef: float = 1.0
    prior_tokens: Tensor = _ABSENT
    proposal_tokens: Tensor = _ABSENT

    def __getitem__(self, rows: Tensor | slice) -> "Minibatch":
        columns = {k: v for k, v in vars(self).items() if isinstance(v, Tensor | Batch) and len(v)}
        return replace(self, **cast(Any, {name: each[rows] for name, each in columns.items()}))

    def by_context(self, values: Tensor) -> Tensor:
        """As `[context, sample]`."""
        assert self.batch.context is not None
        return values.view(len(self.batch.context.inputs), -1)


class LossState(nn.Module):
    """A loss's own parameters and modules, which are trained, and tensors, which are only kept."""

    def __init__(self, **members: Any) -> None:
        super().__init__()
        for name, member in members.items():
            if isinstance(member, nn.Module | nn.Parameter):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)


def policy_gradient(weights: Tensor, log_policy: Tensor) -> Tensor:
    """The loss that ascends the mean of weight · ∇log π(x), with the weights held constant."""
    return -(weights.detach() * log_policy).mean()
