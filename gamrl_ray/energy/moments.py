"""Solving for λ so that E_p φ meets its targets, on one fixed set of the prior's samples.

With φ measured from its target, the objective is the mean over contexts of
log Σ count · exp⟨λ, φ⟩, plus ½ Σ ridge · λ². It is convex.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize

RIDGE = 1e-5
Solver = Callable[["FeatureCounts", np.ndarray], np.ndarray]


def resolution(values: np.ndarray) -> float:
    """A feature's own unit: the least step between its values, which is 1 for a flag or a count.

    Ridges and tolerances are in this unit, so rescaling a feature changes nothing. A continuous
    feature gets a hundredth of its standard deviation, and a constant one 0.
    """
    levels = np.unique(values)
    return max(float(np.diff(levels).min()), float(values.std()) / 100) if len(levels) > 1 else 0.0


@dataclass(frozen=True)
class FeatureCounts:
    """Rows of φ among `draws` samples, and how often each came up or how much it weighs."""

    # `[row, feature]`, and `[row]`.
    values: np.ndarray
    counts: np.ndarray
    draws: int = 1
    # Each row's context, in ascending order. Each context has a Z of its own.
    contexts: np.ndarray | None = None
    # Where the counts are sums of importance weights, the sums of their squares.
    squares: np.ndarray | None = None

    @classmethod
    def empty(cls, features: int) -> "FeatureCounts":
        return cls(np.empty((0, features)), np.empty(0, dtype=np.int64), 0)

    def extended(
        self, values: np.ndarray, draws: int, weights: np.ndarray | None = None
    ) -> "FeatureCounts":
        """With these rows of φ, which are what hard requirements left of `draws` samples."""
        own = np.ones(len(values), dtype=np.int64) if weights is None else weights
        rows, counts = np.concatenate([self.values, values]), np.concatenate([self.counts, own])
        squares = np.concatenate([self.counts if self.squares is None else self.squares, own**2])
        order = np.lexsort([np.zeros(len(rows)), *rows.T])
        rows, is_first = rows[order], np.ones(len(rows), dtype=bool)
        is_first[1:] = (rows[1:] != rows[:-1]).any(1)
        starts = np.flatnonzero(is_first)
        counts, squares = (np.add.reduceat(each[order], starts) for each in (counts, squares))
        return FeatureCounts(rows[starts], counts, self.draws + draws, None, squares)

    @property
    def samples(self) -> np.ndarray:
        """The effective number behind each row."""
        return self.counts if self.squares is None else self.counts**2 / self.squares

    def log_masses(self, weights: np.ndarray) -> np.ndarray:
        return np.log(self.counts) + self.values @ weights

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each context."""
        if self.contexts is None:
            return np.zeros(1, dtype=np.int64)
        return np.asarray(np.unique(self.contexts, return_index=True)[1])

    def _by_row(self, by_context: np.ndarray) -> np.ndarray:
        return np.repeat(by_context, np.diff(self.starts, append=len(self.counts)), 0)

    def _log_totals(self, log_masses: np.ndarray) -> np.ndarray:
        top = np.maximum.reduceat(log_masses, self.starts)
        return np.log(np.add.reduceat(np.exp(log_masses - self._by_row(top)), self.starts)) + top

    def log_z(self, weights: np.ndarray) -> float:
        """The mean over the contexts."""
        return float(self._log_totals(self.log_masses(weights)).mean() - np.log(self.draws))

    def shares(self, weights: np.ndarray) -> np.ndarray:
        """Each row's, where every context has the same mass."""
        log_masses = self.log_masses(weights)
        return np.exp(log_masses - self._by_row(self._log_totals(log_masses))) / len(self.starts)

    def ess(self, weights: np.ndarray) -> float:
        return float(1 / (self.shares(weights) ** 2 / self.samples).sum())

    def moments(self, weights: np.ndarray) -> np.ndarray:
        return self.shares(weights) @ self.values

    def covariance(self, weights: np.ndarray) -> np.ndarray:
        """Within a context, on average."""
        shares = self.shares(weights)[:, None]
        means = np.add.reduceat(self.values * shares, self.starts) * len(self.starts)
        centred = self.values - self._by_row(means)
        return centred.T @ (centred * shares)

    @cached_property
    def units(self) -> np.ndarray:
        return np.array([resolution(column) for column in self.values.T])


def solve_by_snis(counts: FeatureCounts, ridges: np.ndarray) -> np.ndarray:
    """E_p φ from self-normalised importance weights."""
    if not len(ridges):
        return np.zeros(0)
    found = minimize(
        lambda weights: counts.log_z(weights) + ridges @ weights**2 / 2,
        np.zeros(len(ridges)),
        method="trust-exact",
        jac=lambda weights: counts.moments(weights) + ridges * weights,
        hess=lambda weights: counts.covariance(weights) + np.diag(ridges),
        options={"gtol": 1e-10, "initial_trust_radius": 4.0, "max_trust_radius": 1e6},
    )
    return np.asarray(found.x)


def solve_by_rejection(
    counts: FeatureCounts, ridges: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """E_p φ from the samples that rejection accepts, afresh at each step.

    Steps are noisy, so the answer is the mean of the later ones.
    """
    weights, path = np.zeros(len(ridges)), []
    for _ in range(600):
        tilts = counts.values @ weights
        accepted = generator.binomial(counts.counts, np.exp(tilts - tilts.max()))
        gradient = accepted @ counts.values / accepted.sum() + ridges * weights
        step = np.linalg.solve(counts.covariance(weights) + np.diag(ridges), gradient)
        # No step moves two samples' log-weights apart by more than 4.
        weights = weights - step / max(10.0, float(np.ptp(counts.values @ step)) / 4)
        path.append(weights)
    return np.mean(path[200:], 0)


def solve_for(
    counts: FeatureCounts,
    targets: np.ndarray,
    ridges: np.ndarray | None = None,
    solver: Solver = solve_by_snis,
) -> np.ndarray:
    """λ, found with each feature measured from its target and in its own unit."""
    ends = (
        each.reduceat(counts.values, counts.starts).mean(0) for each in (np.minimum, np.maximum)
    )
    reachable = np.clip(targets, *ends)
    units = np.where(counts.units > 0, counts.units, 1.0)
    standard = replace(counts, values=(counts.values - reachable) / units)
    return solver(standard, np.full(len(units), RIDGE) if ridges is None else ridges) / units
