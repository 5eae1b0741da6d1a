"""A fixed sample that covers p whatever a policy does. Reported figures rest on it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray.energy.pool import LogEnergy, Pool, still_needed
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle

DRAWS_AT_ONCE = 48_000
# A finite log-threshold below every weight.
KEEP_ALL = -1e30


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
    ) -> "Reference":
        """The ESS looks perfect until the first rare, heavy sample, hence `min_draws`."""
        parts: list[Pool] = []
        n, log_threshold = min(max(target_ess, min_draws), max_draws), KEEP_ALL
        while n:
            fresh = Pool.draw(energy, proposal, min(n, DRAWS_AT_ONCE), generator)
            pool = Pool.concat([*parts, fresh])
            # Thinning twice equals thinning once only if the threshold never falls.
            log_threshold = max(log_threshold, pool.threshold_for(4 * target_ess))
            parts = [pool.thinned(log_threshold, generator)]
            n = still_needed(pool.draws, parts[0].ess, target_ess, max_draws)
            n = max(n, min(min_draws, max_draws) - pool.draws)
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

    def store(self, bundle: Bundle) -> None:
        bundle.info["reference"] = {"draws": self.pool.draws, "log_threshold": self.log_threshold}
        tensors = {
            "tokens": self.pool.batch.tokens.short(),
            "log_energy": self.pool.log_energy,
            "log_proposal": self.pool.log_proposal,
        }
        bundle.add("reference", {name: each.cpu().numpy() for name, each in tensors.items()})

    @classmethod
    def restore(cls, bundle: Bundle, proposal: Sampler, device: torch.device) -> "Reference":
        info = bundle.info["reference"]
        tensors = {k: torch.tensor(v, device=device) for k, v in bundle.group("reference").items()}
        batch = Batch(tensors["tokens"].long())
        pool = Pool(batch, tensors["log_energy"], tensors["log_proposal"], info["draws"])
        return cls(pool, proposal, info["log_threshold"])
