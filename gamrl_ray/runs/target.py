"""Sampling a stored run's target p, by quasi-rejection from its policy."""

import math
from dataclasses import dataclass
from functools import cached_property

from gamrl_ray import progress
from gamrl_ray.console import say
from gamrl_ray.energy.target import Target
from gamrl_ray.errors import require
from gamrl_ray.evaluation.metrics import TRUSTED_ESS
from gamrl_ray.inference import quasi_rejection as limits
from gamrl_ray.inference.enumeration import exact_pool
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.quasi_rejection import Pilot, QuasiRejection, Threshold
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.devices import run_conditions
from gamrl_ray.models.model import Model
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.runs.stored_models import StoredModels
from gamrl_ray.seeding import stream

# Below this, a stored pilot is not worth the draws that it saves.
USABLE_ESS = 30


@dataclass(frozen=True)
class TargetSamplers:
    """The pilot has a seed of its own, so samples of every seed follow one density."""

    stored: StoredModels
    policy: Model
    energy: Target

    @cached_property
    def _reference(self) -> Reference:
        return self.stored.reference(self.energy, stream(0, "reference", self.policy.device))

    def _pilot_for(self, proposal: Sampler) -> Pilot:
        with progress.stage("choosing the threshold"):
            if (support := self.stored.support) is not None:
                cover = exact_pool(self.energy, support)
                log_proposal = proposal.log_prob(support)
            else:
                generator = stream(0, "pilot", self.policy.device)
                own = Pool.draw(self.energy, proposal, self.stored.pilot_draws, generator)
                cover, log_proposal = self._reference.joined(proposal, own)
            values = self.energy.weighted_values(cover.batch)
            return Pilot.of(cover, log_proposal, values)

    @cached_property
    def pilot(self) -> Pilot:
        stored = self.stored.pilot
        return stored if stored and stored.ess >= USABLE_ESS else self._pilot_for(self.policy)

    @property
    def is_trusted(self) -> bool:
        return self._trusts(self.pilot)

    def _trusts(self, pilot: Pilot) -> bool:
        return self.stored.support is not None or pilot.ess >= TRUSTED_ESS

    @run_conditions(threads=None)
    def at(self, beta: float) -> QuasiRejection:
        require(0 < beta < math.inf, f"β must be a positive number, not {beta}")
        threshold = self.pilot.at(math.log(beta) + self.pilot.log_z)
        require(
            threshold.acceptance >= limits.LOWEST_ACCEPTANCE,
            f"β = {beta:g} would accept {threshold.acceptance:.2g} of the samples: choose a "
            "lower one",
        )
        return QuasiRejection(self.energy, self.policy, threshold, self.policy.max_length)

    @cached_property
    def default(self) -> QuasiRejection:
        proposal: Sampler = self.stored.proposal() or self.policy
        pilot = self.pilot if proposal is self.policy else self._pilot_for(proposal)
        threshold = pilot.default_threshold(is_thin=not self._trusts(pilot))
        if threshold.acceptance < 1 / limits.MOST_DRAWS_A_SAMPLE:
            # The policy has not learned the requirements, which an automaton may know.
            other = self._pilot_for(self._reference.proposal).default_threshold()
            if other.acceptance > 2 * threshold.acceptance:
                proposal, threshold = self._reference.proposal, other
        require(
            threshold.acceptance >= limits.LOWEST_ACCEPTANCE,
            f"only {threshold.acceptance:.2g} of the policy's samples meet the requirements: train "
            "for longer, or give --model policy",
        )
        if remarks := self._what_remains(threshold, pilot):
            draws = f"{1 / threshold.acceptance:,.0f} draw(s) a sample"
            say(f"warning: every requirement holds, but with {draws} {'; '.join(remarks)}")
        return QuasiRejection(self.energy, proposal, threshold, self.policy.max_length)

    def _what_remains(self, threshold: Threshold, pilot: Pilot) -> list[str]:
        remarks, goals = [], self.stored.targets
        if threshold.total_variation > limits.MOST_DISTANCE:
            remarks.append(f"the total variation from p is about {threshold.total_variation:.2f}")
        figures = threshold.moments, threshold.moment_errors, threshold.moment_gaps
        names = self.energy.weights
        for name, mean, error, gap in zip(names, *(x.tolist() for x in figures), strict=True):
            error *= self.stored.support is None
            if max(gap, abs(mean - goals.get(name, mean)) - 2 * error) > limits.MOST_MOMENT_GAP:
                goal = f"its goal of {goals[name]:g}" if name in goals else f"p's by {gap:.2g}"
                remarks.append(f"{name} has a mean of about {mean:.3g}, which misses {goal}")
        if not self._trusts(pilot):
            remarks.append(f"the distance from p rests on an ESS of only {pilot.ess:.0f}")
        return remarks
