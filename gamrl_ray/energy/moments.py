"""Solving for λ so that E_p φ meets its targets, on one fixed tally of the prior's samples.

With φ measured from its target, the objective is log Σ count · exp⟨λ, φ⟩ + ½ Σ ridge · λ². It is
convex.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, softmax

RIDGE = 1e-5
Solver = Callable[["Tally", np.ndarray], np.ndarray]


def resolution(values: np.ndarray) -> float:
    """A feature's own unit: the least step between its values, which is 1 for a flag or a count.

    Ridges and tolerances are in this unit, so rescaling a feature changes nothing. A continuous
    feature gets a hundredth of its standard deviation, and a constant one 0.
    """
    levels = np.unique(values)
    return max(float(np.diff(levels).min()), float(values.std()) / 100) if len(levels) > 1 else 0.0


@dataclass(frozen=True)
class Tally:
    """The distinct rows of φ among `draws` samples, and how often each came up."""

    values: np.ndarray
    counts: np.ndarray
    draws: int

    @classmethod
    def empty(cls, features: int) -> "Tally":
        return cls(np.empty((0, features)), np.empty(0, dtype=np.int64), 0)

    def extended(self, values: np.ndarray, draws: int) -> "Tally":
        """With these rows of φ, which are what hard requirements left of `draws` samples."""
        rows = np.concatenate([self.values, values])
        counts = np.concatenate([self.counts, np.ones(len(values), dtype=np.int64)])
        order = np.lexsort([np.zeros(len(rows)), *rows.T])
        rows, counts = rows[order], counts[order]
        is_first = np.ones(len(rows), dtype=bool)
        is_first[1:] = (rows[1:] != rows[:-1]).any(1)
        starts = np.flatnonzero(is_first)
        return Tally(rows[starts], np.add.reduceat(counts, starts), self.draws + draws)

    def log_masses(self, weights: np.ndarray) -> np.ndarray:
        return np.log(self.counts) + self.values @ weights

    def log_z(self, weights: np.ndarray) -> float:
        return float(logsumexp(self.log_masses(weights)) - np.log(self.draws))

    def shares(self, weights: np.ndarray) -> np.ndarray:
        return np.asarray(softmax(self.log_masses(weights)))

    def ess(self, weights: np.ndarray) -> float:
        return float(1 / (self.shares(weights) ** 2 / self.counts).sum())

    def moments(self, weights: np.ndarray) -> np.ndarray:
        return self.shares(weights) @ self.values

    def covariance(self, weights: np.ndarray) -> np.ndarray:
        centred = self.values - self.moments(weights)
        return centred.T @ (centred * self.shares(weights)[:, None])

    @cached_property
    def units(self) -> np.ndarray:
        return np.array([resolution(column) for column in self.values.T])


def _newton_step(
    tally: Tally, weights: np.ndarray, gradient: np.ndarray, ridges: np.ndarray, trust: float
) -> np.ndarray:
    """A Newton step, shortened so that no two samples' log-weights move apart by over `trust`."""
    step = -np.linalg.solve(tally.covariance(weights) + np.diag(ridges), gradient)
    return step / max(1.0, float(np.ptp(tally.values @ step)) / trust)


def solve_by_snis(tally: Tally, ridges: np.ndarray) -> np.ndarray:
    """E_p φ from self-normalised importance weights; Newton's method with backtracking."""

    def objective(weights: np.ndarray) -> float:
        return tally.log_z(weights) + float(ridges @ weights**2) / 2

    weights, trust = np.zeros(len(ridges)), 8.0
    for _ in range(300):
        gradient = tally.moments(weights) + ridges * weights
        step = _newton_step(tally, weights, gradient, ridges, trust)
        if -gradient @ step < 1e-15:
            break
        if objective(weights + step) < objective(weights) + 1e-4 * (gradient @ step):
            weights, trust = weights + step, 2 * trust
        else:
            trust = float(np.ptp(tally.values @ step)) / 4
            if trust < 1e-9:
                break
    return weights


def solve_by_rejection(
    tally: Tally, ridges: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """E_p φ from the samples that rejection accepts, afresh at each step.

    Steps are noisy, so the answer is the mean of the later ones.
    """
    weights, path = np.zeros(len(ridges)), []
    for _ in range(600):
        tilts = tally.values @ weights
        accepted = generator.binomial(tally.counts, np.exp(tilts - tilts.max()))
        gradient = accepted @ tally.values / accepted.sum() + ridges * weights
        weights = weights + 0.1 * _newton_step(tally, weights, gradient, ridges, trust=40.0)
        path.append(weights)
    return np.mean(path[200:], 0)


def solve_for(
    tally: Tally,
    targets: np.ndarray,
    ridges: np.ndarray | None = None,
    solver: Solver = solve_by_snis,
) -> np.ndarray:
    """λ, found with each feature measured from its target and in its own unit."""
    reachable = np.clip(targets, tally.values.min(0), tally.values.max(0))
    units = np.where(tally.units > 0, tally.units, 1.0)
    standard = replace(tally, values=(tally.values - reachable) / units)
    return solver(standard, np.full(len(units), RIDGE) if ridges is None else ridges) / units
