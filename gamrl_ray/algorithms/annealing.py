"""Reaching a rare target through easier energies."""

import math
from dataclasses import replace

from gamrl_ray.algorithms.problem import EnergyPath
from gamrl_ray.energy.pool import Pool

# With less effective sample size than this in its first round, a target counts as rare.
RARE_ESS = 15
# The share of a round's draws that must be effective for β to rise.
EFFICIENCY = 0.3


class Annealing:
    """Each round, aims at the hardest energy on the path that the proposal covers well."""

    def __init__(self, path: EnergyPath) -> None:
        self.path, self.beta, self.evaluations = path, 0.0, 0

    def ease(self, pool: Pool) -> Pool | None:
        """The pool weighted for an easier energy, or None once the true one is within reach."""
        if pool.ess >= EFFICIENCY / 3 * pool.draws:
            return None
        eased = self._at(pool, self.beta)
        # A few steps a round at most, so that the policy learns each energy before the next.
        for _ in range(3):
            beta = max(1.1 * self.beta, self.beta + 0.05)
            harder = self._at(pool, beta)
            if harder.ess < EFFICIENCY * pool.draws or math.isinf(beta):
                break
            eased, self.beta = harder, beta
        return eased

    def _at(self, pool: Pool, beta: float) -> Pool:
        self.evaluations += len(pool)
        return replace(pool, log_energy=self.path(pool.batch, beta).double())
