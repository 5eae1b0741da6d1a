"""Quasi-rejection sampling (Eikema et al. 2022): trading speed for closeness to p."""

import math
from dataclasses import dataclass

import torch

from gamrl_ray import progress
from gamrl_ray.errors import require
from gamrl_ray.inference.pool import LogEnergy, Pool, accept, draws_at_once
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch

LOWEST_ACCEPTANCE = 1e-4


@dataclass(frozen=True)
class QuasiRejection:
    """Accepts x ~ π with probability min(1, p(x) / (β π(x))), so it samples min(p, β π)."""

    energy: LogEnergy
    policy: Sampler
    log_ceiling: float
    acceptance: float
    total_variation: float
    draws_at_once: int

    @classmethod
    def calibrate(
        cls, energy: LogEnergy, policy: Sampler, beta: float, cover: Pool, log_policy: torch.Tensor
    ) -> "QuasiRejection":
        """`cover` must cover p whatever π does, and `log_policy` is log π of its samples."""
        require(0 < beta < math.inf, f"β must be a positive number, not {beta}")
        log_ceiling = math.log(beta) + cover.log_z
        log_kept = torch.minimum(cover.log_energy, log_policy + log_ceiling)
        log_mass = Pool(cover.batch, log_kept, cover.log_proposal, cover.draws).log_z
        acceptance = min(math.exp(log_mass - log_ceiling), 1.0)
        require(
            acceptance >= LOWEST_ACCEPTANCE,
            f"β = {beta:g} would accept {acceptance:.2g} of the samples: choose a lower one",
        )
        distance = cover.total_variation(log_kept - log_mass)
        return cls(
            energy,
            policy,
            log_ceiling,
            acceptance,
            distance,
            draws_at_once(max(cover.batch.width, 1)),
        )

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        parts, missing = [self.policy.sample(0, generator)], n
        while missing > 0:
            draws = min(math.ceil(1.2 * missing / self.acceptance), self.draws_at_once)
            pool = Pool.draw(self.energy, self.policy, draws, generator)
            parts.append(pool.batch[accept(pool.log_weights - self.log_ceiling, generator)])
            missing -= len(parts[-1])
            progress.note(f"quasi-rejection has kept {min(n - missing, n):,} of {n:,} samples")
        return Batch.concat(parts)[:n]
