"""Fitting a GAM's λ: how many samples that takes, and which features they cannot fit."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch

from gamrl_ray import progress
from gamrl_ray.energy.moments import (
    RIDGE,
    FeatureCounts,
    Solver,
    solve_by_rejection,
    solve_by_snis,
    solve_for,
)
from gamrl_ray.energy.target import Target, Term
from gamrl_ray.energy.twisting import twisted_start
from gamrl_ray.errors import require
from gamrl_ray.features.feature import Feature, measure_all
from gamrl_ray.inference.pool import draws_at_once, still_needed
from gamrl_ray.models.network import Network
from gamrl_ray.models.sampler import Sampler, sample_scored
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch

Estimator = Literal["snis", "rejection"]
# Boosting what fewer samples than this show would boost its unseen relatives without limit.
FEWEST_EXAMPLES = 5
# A miss of less than this many of a feature's units is not worth more draws or a warning: for a
# moment of the data, and for one that the user asked for, where it only allows for the ridge.
NEGLIGIBLE, NEGLIGIBLE_IF_ASKED = 0.005, 3e-4
# Requirements that fewer of the prior's samples meet are rare.
RARE_SHARE = 0.01
RIDGE_CHOICES = (RIDGE, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@dataclass(frozen=True)
class Fit:
    target: Target
    log_z: float
    draws: int
    # By feature.
    warnings: dict[str, str]
    # What drew the samples.
    proposal: Sampler


@dataclass(frozen=True)
class GamFitter:
    # Their weights are ignored.
    terms: tuple[Term, ...]
    # For each weighted feature.
    targets: tuple[float, ...]
    estimator: Estimator = "snis"
    target_ess: int = 5000
    max_draws: int = 1_000_000
    # Given validation data, each weight's ridge is chosen by the GAM's likelihood of it.
    ridge_data: Batch | None = None
    max_length: int = 1
    # The features whose targets the user gave.
    asked: frozenset[str] = frozenset()

    @property
    def features(self) -> dict[str, Feature]:
        return {term.name: term.feature for term in self.terms if term.weight is not None}

    def fit(self, prior: Sampler, generator: torch.Generator) -> Fit:
        gam = Target(prior, self.terms)
        counts, n = FeatureCounts.empty(len(self.targets)), min(self.target_ess, self.max_draws)
        proposal = self._proposal(gam, generator)
        while n:
            batch, log_proposal = sample_scored(
                proposal, min(n, draws_at_once(self.max_length)), generator
            )
            allowed, shares, ess = gam.allows(batch), None, 0.0
            if proposal is not prior:
                shares = (prior.log_prob(batch) - log_proposal)[allowed].exp().cpu().numpy()
            counts = counts.extended(
                gam.weighted_values(batch)[allowed].cpu().numpy(), len(batch), shares
            )
            if len(counts.counts):
                weights, fitted = self._solve_what_can_be(counts)
                ess = (
                    0.0 if (self._missed(counts, weights) & ~fitted).any() else counts.ess(weights)
                )
            progress.note(f"fitting λ, {counts.draws:,} samples so far")
            n = still_needed(counts.draws, ess, self.target_ess, self.max_draws)
        require(
            len(counts.counts),
            f"none of {counts.draws:,} samples from the prior meets the hard requirements",
        )
        warnings = self._warnings(counts, weights, fitted)
        ridges = self._choose_ridges(counts, fitted)
        weights = self._solve(counts, fitted, ridges)
        if self.estimator == "rejection" and fitted.any():
            rejecting = np.random.default_rng(generator.initial_seed())
            weights = self._solve(
                counts, fitted, ridges, partial(solve_by_rejection, generator=rejecting)
            )
        return Fit(
            gam.with_weights(weights.tolist()),
            counts.log_z(weights),
            counts.draws,
            warnings,
            proposal,
        )

    def _proposal(self, gam: Target, generator: torch.Generator) -> Sampler:
        """The prior, or where that seldom meets the requirements, its twist by their automata."""
        required = [x for x in self.terms if x.weight is None and x.feature.automaton]
        if not (required and isinstance(gam.prior, Network)):
            return gam.prior
        own = stream(generator.initial_seed(), "rarity", generator.device)
        probe = gam.prior.sample(min(2000, draws_at_once(self.max_length)), own)
        if Target(gam.prior, tuple(required)).allows(probe).double().mean() >= RARE_SHARE:
            return gam.prior
        return twisted_start(gam.prior, required, generator.initial_seed())[0]

    def _solve(
        self,
        counts: FeatureCounts,
        fitted: np.ndarray,
        ridges: np.ndarray,
        solver: Solver = solve_by_snis,
    ) -> np.ndarray:
        own, weights = replace(counts, values=counts.values[:, fitted]), np.zeros(len(fitted))
        weights[fitted] = solve_for(own, np.array(self.targets)[fitted], ridges[fitted], solver)
        return weights

    def _solve_what_can_be(self, counts: FeatureCounts) -> tuple[np.ndarray, np.ndarray]:
        """λ, with 0 for each feature that too few samples show, and a mask of the others."""
        fitted = np.ones(len(self.features), dtype=bool)
        while True:
            weights = self._solve(counts, fitted, np.full(len(fitted), RIDGE))
            examples = np.array(
                [
                    self._examples(counts, weights, j) if on else np.inf
                    for j, on in enumerate(fitted)
                ]
            )
            if (examples >= FEWEST_EXAMPLES).all():
                return weights, fitted
            fitted[examples.argmin()] = False

    def _examples(self, counts: FeatureCounts, weights: np.ndarray, feature: int) -> float:
        """How many samples that count show the feature at other than its commonest value."""
        others = np.where(np.arange(len(weights)) == feature, 0.0, weights)
        shares = counts.shares(others)
        levels, level_of = np.unique(counts.values[:, feature], return_inverse=True)
        commonest = np.bincount(level_of, shares).argmax()
        if levels[commonest] == self.targets[feature]:
            return math.inf
        counted = np.minimum(counts.samples, shares * counts.ess(others))
        return float(counted[level_of != commonest].sum())

    def _missed(self, counts: FeatureCounts, weights: np.ndarray) -> np.ndarray:
        gap = np.abs(counts.moments(weights) - self.targets)
        slack = [NEGLIGIBLE_IF_ASKED if x in self.asked else NEGLIGIBLE for x in self.features]
        # One value says nothing of a unit, but our own features have one of about 1.
        known = [feature.span is not None for feature in self.features.values()]
        units = np.where(counts.units > 0, counts.units, known)
        return np.asarray(gap > slack * units + 1e-9 * np.abs(self.targets))

    def _warnings(
        self, counts: FeatureCounts, weights: np.ndarray, fitted: np.ndarray
    ) -> dict[str, str]:
        names, moments = list(self.features), counts.moments(weights)
        return {
            names[j]: f"the target {self.targets[j]:.4g} for {names[j]} cannot be met; the GAM has "
            f"{moments[j]:.4g}"
            if fitted[j] or self._examples(counts, 0 * weights, int(j)) >= FEWEST_EXAMPLES
            else f"the prior never produces {names[j]}, or too seldom to fit it from "
            f"{counts.draws:,} samples: its weight stays 0, and the GAM has {moments[j]:.4g} for a "
            f"target of {self.targets[j]:.4g}"
            for j in np.flatnonzero(self._missed(counts, weights))
        }

    def _choose_ridges(self, counts: FeatureCounts, fitted: np.ndarray) -> np.ndarray:
        ridges = np.full(len(fitted), RIDGE)
        if self.ridge_data is None:
            return ridges
        held_out = measure_all([*self.features.values()], self.ridge_data).mean(0).cpu().numpy()
        for feature in np.flatnonzero(fitted):
            losses = []
            for ridges[feature] in RIDGE_CHOICES:
                weights = self._solve(counts, fitted, ridges)
                losses.append(counts.log_z(weights) - weights @ held_out)
            ridges[feature] = RIDGE_CHOICES[np.argmin(losses)]
        return ridges
