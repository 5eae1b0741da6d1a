"""Winning back a part of p that the proposal has lost.

What q never draws, π is never taught, and the next q is π. So a mode that one early round happens
to miss can stay lost for good. The prior still covers it.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.sampler import Sampler

# Past this ratio of p to q, a few per cent of p come up less than once in a round.
BLIND_RATIO = 100
NOTICEABLE_MASS = 0.01


@dataclass(frozen=True)
class BlindSpot:
    """The sequences to which the proposal gives far less probability than p does."""

    proposal: Sampler
    validation_sample: Pool

    @torch.no_grad()
    def covers(self, pool: Pool) -> Tensor:
        log_ratio = (
            pool.log_energy - self.validation_sample.log_z - self.proposal.log_prob(pool.batch)
        )
        return log_ratio > math.log(BLIND_RATIO)

    def is_noticeable(self) -> bool:
        return (
            float(self.validation_sample.expect(self.covers(self.validation_sample)))
            > NOTICEABLE_MASS
        )

    def patch(self, from_proposal: Pool, from_prior: Pool) -> Pool:
        """The prior's samples inside the spot and the proposal's outside, still unbiased."""
        inside = from_prior[self.covers(from_prior)]
        oversampling = math.log(from_prior.draws / from_proposal.draws)
        inside = replace(inside, log_proposal=inside.log_proposal + oversampling, draws=0)
        return Pool.concat([from_proposal[~self.covers(from_proposal)], inside])
