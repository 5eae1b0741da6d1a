"""Reaching a rare target through easier energies."""

from dataclasses import replace

from gamrl_ray.energy.target import EnergyPath
from gamrl_ray.inference.pool import Pool
from gamrl_ray.training.state import Progress

# With less effective sample size than this in its first round, a target counts as rare.
RARE_ESS = 15
# The share of a round's draws that must be effective for β to rise. Half-way energies are the
# hardest for a small network to imitate, so asking for more would leave β stuck among them.
EFFICIENCY = 0.03
# β rises slowly, so that the policy learns each energy before the next.
GROWTH, LEAST_STEP, HIGHEST = 1.05, 0.05, 1e6


def ease(pool: Pool, path: EnergyPath, progress: Progress) -> Pool:
    """Weighted for the hardest energy on the path that the proposal covers, or for the true one."""

    def at(beta: float) -> Pool:
        progress.energy_evaluations += len(pool)
        return replace(pool, log_energy=path(pool.batch, beta).double())

    progress.annealing, beta = pool.ess < EFFICIENCY * pool.draws, progress.beta or 0.0
    if not progress.annealing:
        return pool
    higher = min(max(GROWTH * beta, beta + LEAST_STEP), HIGHEST)
    if (harder := at(higher)).ess < EFFICIENCY * pool.draws:
        return at(beta)
    progress.beta = higher
    return harder
