"""Reaching a rare target through easier energies."""

from dataclasses import replace

from gamrl_ray.algorithms.problem import EnergyPath
from gamrl_ray.energy.pool import Pool

# With less effective sample size than this in its first round, a target counts as rare.
RARE_ESS = 15
# The share of a round's draws that must be effective for β to rise. Half-way energies are the
# hardest for a small network to imitate, so a higher bar would leave β stuck among them.
EFFICIENCY = 0.03
# β rises slowly, so that the policy learns each energy before the next.
GROWTH, LEAST_RISE, HIGHEST = 1.05, 0.05, 1e6


class Annealing:
    """Each round, aims at a harder energy on the path if the proposal covers it well enough."""

    def __init__(self, path: EnergyPath) -> None:
        self.path, self.beta, self.evaluations = path, 0.0, 0

    def ease(self, pool: Pool) -> Pool | None:
        """The pool weighted for an easier energy, or None once the true one is within reach."""
        if pool.ess >= EFFICIENCY * pool.draws:
            return None
        beta = min(max(GROWTH * self.beta, self.beta + LEAST_RISE), HIGHEST)
        harder = self._at(pool, beta)
        if harder.ess < EFFICIENCY * pool.draws:
            return self._at(pool, self.beta)
        self.beta = beta
        return harder

    def _at(self, pool: Pool, beta: float) -> Pool:
        self.evaluations += len(pool)
        return replace(pool, log_energy=self.path(pool.batch, beta).double())
