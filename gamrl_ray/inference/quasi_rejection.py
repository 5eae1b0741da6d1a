"""Quasi-rejection sampling (Eikema et al. 2022): trading speed for closeness to p.

Accepting x ~ q with probability min(1, P(x) / (c q(x))) samples min(P, c q), normalised. The
threshold c is β·Z. However low it is, nothing with P(x) = 0 is accepted.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray import progress
from gamrl_ray.errors import require
from gamrl_ray.inference.pool import LogEnergy, Pool, accept, draws_at_once, effective_size
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch

LOWEST_ACCEPTANCE, MOST_DRAWS_A_SAMPLE = 1e-4, 50
# What the default threshold promises of the total variation from p, and of each moment.
MOST_DISTANCE, MOST_MOMENT_GAP = 0.05, 0.02
# It aims well inside that, since the pilot and the fit of λ have errors of their own.
AIMED_DISTANCE, AIMED_MOMENT_GAP = 0.02, 0.004
THRESHOLDS_TRIED, THIN_PILOTS_FACTOR = 200, 2.5


@dataclass(frozen=True)
class Threshold:
    """A threshold, with a pilot's estimates of what it gives."""

    log_value: float
    acceptance: float
    total_variation: float
    # `[feature]`: the accepted samples' means, their standard errors, and their gaps from p's.
    moments: Tensor
    moment_errors: Tensor
    moment_gaps: Tensor

    @property
    def shortfall(self) -> float:
        """At most 1 where it is as close to p as we aim for."""
        gap = max(self.moment_gaps.tolist(), default=0.0)
        return max(self.total_variation / AIMED_DISTANCE, gap / AIMED_MOMENT_GAP)


@dataclass(frozen=True)
class Pilot:
    """A weighted sample that covers p, from which any threshold's effect can be estimated."""

    # `[sample]`: the logs of weights that sum to Z, and log P - log q.
    log_masses: Tensor
    log_ratios: Tensor
    # `[sample, feature]`
    values: Tensor

    @classmethod
    def of(cls, cover: Pool, log_proposal: Tensor, values: Tensor) -> "Pilot":
        """`cover` must cover p whatever q does, and `log_proposal` is log q of its samples."""
        rows, log_masses = cover.log_energy.isfinite(), cover.log_weights - math.log(cover.draws)
        require(rows.any(), f"none of {cover.draws:,} draws meets the requirements")
        return cls(log_masses[rows], (cover.log_energy - log_proposal)[rows], values[rows])

    @property
    def log_z(self) -> float:
        return float(self.log_masses.logsumexp(0))

    @property
    def ess(self) -> float:
        return effective_size(self.log_masses)

    def at(self, log_threshold: float) -> Threshold:
        log_kept = self.log_masses + (log_threshold - self.log_ratios).clamp(max=0)
        target, kept = self.log_masses.softmax(0), log_kept.softmax(0)
        moments = kept @ self.values
        return Threshold(
            log_threshold,
            min(math.exp(float(log_kept.logsumexp(0)) - log_threshold), 1.0),
            float((target - kept).clamp(min=0).sum()),
            moments,
            (kept[:, None] * (self.values - moments)).norm(dim=0),
            (moments - target @ self.values).abs(),
        )

    def default_threshold(self, is_thin: bool = False) -> Threshold:
        """The lowest that is close enough to p, or else the best that the draws allow.

        Where the requirements alone take more draws than that, they are all that is bought. A thin
        pilot has missed the heaviest samples, so the threshold is then raised to allow for them.
        """
        highest = self.log_z + math.log(MOST_DRAWS_A_SAMPLE)
        lowest = min(float(self.log_ratios.min()), highest)
        steps = torch.linspace(max(lowest, highest - 12), highest, THRESHOLDS_TRIED).tolist()
        tried = [self.at(each) for each in (lowest, *steps)]
        is_affordable = tried[0].acceptance >= 1 / MOST_DRAWS_A_SAMPLE
        least = 1 / MOST_DRAWS_A_SAMPLE if is_affordable else 0.9 * tried[0].acceptance
        tried = [each for each in tried if each.acceptance >= least]
        enough = max(1.0, 1.01 * min(each.shortfall for each in tried))
        lowest_close = next((each for each in tried if each.shortfall <= enough), tried[0])
        ceiling = lowest_close.log_value + is_thin * math.log(THIN_PILOTS_FACTOR)
        return [each for each in tried if each.log_value <= ceiling][-1]


@dataclass(frozen=True)
class QuasiRejection:
    energy: LogEnergy
    proposal: Sampler
    threshold: Threshold
    max_length: int

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        parts, missing = [self.proposal.sample(0, generator)], n
        while missing > 0:
            draws = math.ceil(1.1 * missing / self.threshold.acceptance)
            pool = Pool.draw(
                self.energy, self.proposal, min(draws, draws_at_once(self.max_length)), generator
            )
            rows = accept(pool.log_weights - self.threshold.log_value, generator).nonzero()[:, 0]
            # A mixture gives one part's draws first, so the surplus is dropped at random.
            order = torch.randperm(len(rows), generator=generator, device=rows.device)
            parts.append(pool.batch[rows[order]])
            missing -= len(rows)
            progress.note(f"quasi-rejection has kept {min(n - missing, n):,} of {n:,} samples")
        return Batch.concat(parts)[:n]

    def log_prob(self, batch: Batch) -> Tensor:
        """Its constant is the acceptance rate, which is only as exact as the pilot."""
        log_proposal = self.proposal.log_prob(batch).double()
        # An energy need not be defined past the length cap, where q is 0.
        log_energy = self.energy(batch.padded_to(min(batch.width, self.max_length)))
        log_kept = log_proposal.minimum(log_energy - self.threshold.log_value)
        return log_kept - math.log(self.threshold.acceptance)
