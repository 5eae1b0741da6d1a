"""A fixed sample that covers p whatever a policy does. Reported figures rest on it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray import progress
from gamrl_ray.inference.pool import LogEnergy, Pool, draws_at_once, still_needed
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import KEPT_TOKENS
from gamrl_ray.storage import Bundle

# A finite log-threshold below every weight.
KEEP_ALL = -1e30
VALIDATION_SIZE = 1000


@dataclass(frozen=True)
class Reference:
    """Draws from `proposal`, thinned at `log_threshold` to bound their memory."""

    pool: Pool
    proposal: Sampler
    log_threshold: float

    @classmethod
    def draw(
        cls,
        energy: LogEnergy,
        proposal: Sampler,
        target_ess: int,
        max_draws: int,
        generator: torch.Generator,
        min_draws: int,
        max_length: int = 1,
    ) -> "Reference":
        """The ESS looks perfect until the first rare, heavy sample, hence `min_draws`."""
        parts: list[Pool] = []
        target_ess = min(target_ess, KEPT_TOKENS // max_length // 2)
        n, log_threshold = min(max(target_ess, min_draws), max_draws), KEEP_ALL
        while n:
            fresh = Pool.draw(energy, proposal, min(n, draws_at_once(max_length)), generator)
            pool = Pool.concat([*parts, fresh])
            # Thinning twice equals thinning once only if the threshold never falls.
            log_threshold = max(log_threshold, pool.threshold_for(4 * target_ess))
            parts = [pool.thinned(log_threshold, generator)]
            n = still_needed(pool.draws, parts[0].ess, target_ess, max_draws)
            n = max(n, min(min_draws, max_draws) - pool.draws)
            progress.note(f"drawing samples of p: an ESS of {parts[0].ess:,.0f} of {target_ess:,}")
        return cls(parts[0], proposal, log_threshold)

    def joined(self, policy: Sampler, own: Pool) -> tuple[Pool, Tensor]:
        """These samples and a policy's `own` as one pool, with log π of each.

        Each is weighted against the mixture of both sources (the balance heuristic), which is as
        sharp as the policy's samples where the policy is good, and not blind where it is not.
        """
        log_policy = torch.cat([policy.log_prob(self.pool.batch), own.log_proposal])
        kept = torch.minimum(self.proposal.log_prob(own.batch), own.log_energy - self.log_threshold)
        both = Pool.concat([self.pool, own])
        log_mixture = torch.logaddexp(
            log_policy + math.log(own.draws / both.draws),
            torch.cat([self.pool.log_proposal, kept]) + math.log(self.pool.draws / both.draws),
        )
        # π's mass is known to be 1. Its estimate errs as Z's does where π is near p, so dividing
        # by it cancels that noise, and no divergence comes out below 0.
        log_mixture += Pool(both.batch, log_policy, log_mixture, both.draws).log_z
        return Pool(both.batch, both.log_energy, log_mixture, both.draws), log_policy

    def thinned_to(self, size: int, generator: torch.Generator) -> "Reference":
        log_threshold = max(self.log_threshold, self.pool.threshold_for(size))
        return Reference(self.pool.thinned(log_threshold, generator), self.proposal, log_threshold)

    def store(self, bundle: Bundle) -> None:
        self.pool.store(bundle, "reference")
        bundle.info["reference"]["log_threshold"] = self.log_threshold

    @classmethod
    def restore(cls, bundle: Bundle, proposal: Sampler, device: torch.device) -> "Reference":
        pool = Pool.restore(bundle, "reference", device)
        return cls(pool, proposal, bundle.info["reference"]["log_threshold"])

    def validation_sample(
        self, energy: LogEnergy, max_length: int, generator: torch.Generator
    ) -> Pool:
        """A smaller sample of p for training to steer by. It shares no draw with this one."""
        share = min(1.0, 2 * VALIDATION_SIZE / self.pool.ess)
        draws = math.ceil(share * self.pool.draws)
        fresh = Reference.draw(
            energy,
            self.proposal,
            2 * VALIDATION_SIZE,
            self.pool.draws,
            generator,
            draws,
            max_length,
        )
        return fresh.pool.thinned_to(VALIDATION_SIZE, generator)
