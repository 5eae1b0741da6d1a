"""Fitting a language model's GAM and its look-aheads, and drawing the samples that trials share.

Samples are costly, so each stage draws from the best guide so far: first the prior, then the
automata's look-ahead, then the token scores, and at last the finished guide, for the bank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import softmax
from torch import Tensor

from gamrl_ray import progress
from gamrl_ray.energy.guide import GuideSettings, LmGuide
from gamrl_ray.energy.moments import FeatureCounts, solve_for
from gamrl_ray.energy.target import Target, Term
from gamrl_ray.energy.token_scores import fit_token_scores
from gamrl_ray.errors import require
from gamrl_ray.features.feature import zero_to_one
from gamrl_ray.features.specs import classifier_of
from gamrl_ray.inference.pool import Pool, effective_size
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.guided import Guided
from gamrl_ray.models.pretrained.markov import Observed
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.sequences.batch import Context

# Of a weight, in one small pass. A wild one would leave the next pass blind to the other side.
MOST_STEP = 4.0
ESS_A_PROMPT, MOST_ROLLOUTS = 30, 1500
# A mixture has a component for each combination of this many flags, at most.
MOST_MIXED = 3
# Pairs of sharpness and adaptation to try. The first suits a model that meets its requirements
# unasked, the second a fixed form, and the third rare words.
TUNINGS = ((0.4, 0.0), (1.0, 0.0), (1.0, 0.8))
SCORE_ROUNDS, MOST_STRENGTH = 2, 8.0


@dataclass(frozen=True)
class Fitted:
    target: Target
    # None where no look-ahead could be made.
    guide: LmGuide | None
    # The guide times the prior, or else the prior.
    proposal: LmPrior
    # Its weighted sample of p, and each prompt's log Z.
    bank: Pool
    log_z: Tensor
    from_prior: Pool
    warnings: list[str]


@dataclass(frozen=True)
class LmFitter:
    # On the prior, with weights of 0.
    target: Target
    prior: LmPrior
    # For each weighted term.
    moments: list[float]
    # The terms that have automata.
    covered: list[str]
    # Token scores need no prompt's Z, so they may learn from more prompts than the prior has.
    wider: Context
    generator: torch.Generator

    def fit(self, size: int) -> Fitted:
        opaque = [
            x for x in (*self.target.terms, self.target.reward) if x and x.name not in self.covered
        ]
        with progress.stage("sampling the prior"):
            observed = Observed(self.prior.given(self.wider))
            first = self._draw(observed, 3 * size // 8 if opaque else min(size // 4, MOST_ROLLOUTS))
            target = self._refitted(self.target, first, self.covered, by_prompt=False)
        weighted = [x for x in target.terms if x.weight is not None and x.name in self.covered]
        mixed = [x.name for x in weighted if x.feature.span is zero_to_one][:MOST_MIXED]
        settings = GuideSettings(
            self.covered, mixed, [0.5 ** len(mixed)] * 2 ** len(mixed), target.weights
        )
        guide, left = (
            LmGuide(self.prior, target, observed.markov_model(), settings),
            size - len(first),
        )
        if self.covered:
            with progress.stage("fitting the automata's look-ahead"):
                target, guide = self._fit_constraints(target, guide, size // 8)
                left -= size // 8
        if opaque:
            with progress.stage("fitting token scores"):
                guide = self._fit_scores(guide, opaque, first, left - size // 4)
                left = left if guide.scores is None else size // 4
        is_useful = bool(self.covered) or guide.scores is not None
        proposal = Guided(self.prior, guide) if is_useful else self.prior
        with progress.stage("drawing the bank of samples"):
            # Its traces are about to be stored, so none should be dropped and made again.
            proposal.traces.capacity = proposal.traces.capacity * 3 // 2
            drawn = self._draw(proposal, left)
            target, warnings = self._with_final_weights(target, proposal, drawn, first)
        bank = _tilted(drawn, target)
        require(
            bank.ess, f"none of {left:,} samples meets the requirements: raise --size or --length"
        )
        return Fitted(
            target, guide if is_useful else None, proposal, bank, self._log_z(bank), first, warnings
        )

    def _draw(self, proposal: Model, n: int) -> Pool:
        """A weighted sample of the prior."""
        return Pool.draw(self.prior.log_prob, proposal, n, self.generator)

    def _fit_constraints(
        self, target: Target, guide: LmGuide, draws: int
    ) -> tuple[Target, LmGuide]:
        """Each try has the same prompts, and the one with the least KL(g‖p) wins."""
        each = max(draws // len(TUNINGS), 1)
        prompts = self.prior.contexts.first(count := min(len(self.prior.contexts.inputs), each))
        tunings = TUNINGS if guide.has_only_requirements else [(1.0, 0.0)] * len(TUNINGS)
        tried = [{"sharpness": x, "adaptation": y} for x, y in tunings]
        pools = []
        for tuning in tried:
            proposal = Guided(self.prior, guide.with_settings(**tuning)).given(prompts)
            pools.append(self._draw(proposal, each // count * count))
            target = self._refitted(target, Pool.concat(pools), self.covered, by_prompt=False)
            own = {name: target.weights[name] for name in self.covered if name in target.weights}
            guide = guide.with_settings(weights=guide.settings.weights | own)
        tilts = (
            _tilted(pool, Target(self.prior, tuple(guide.covered))).log_weights for pool in pools
        )
        means = [float(each[each.isfinite()].mean().nan_to_num(-math.inf)) for each in tilts]
        shares = self._shares(target, guide, Pool.concat(pools))
        return target, guide.with_settings(**tried[int(np.argmax(means))], shares=shares)

    def _shares(self, target: Target, guide: LmGuide, pool: Pool) -> list[float]:
        """Of the mixture's components: as p has them, but with exactly the flags' goals."""
        if not (mixed := guide.settings.mixed):
            return [1.0]
        weights = _tilted(pool, target).weights.nan_to_num().cpu()
        masses = torch.bincount(guide.component_of(pool.batch).cpu(), weights, 2 ** len(mixed))
        flags = np.arange(len(masses))[:, None] >> np.arange(len(mixed)) & 1
        counts, goals = FeatureCounts(flags.astype(float), masses.numpy() + 1e-6), self._goals
        return list(counts.shares(solve_for(counts, np.array([goals[x] for x in mixed]))).tolist())

    @property
    def _goals(self) -> dict[str, float]:
        return dict(zip(self.target.weights, self.moments, strict=True))

    def _fit_scores(self, guide: LmGuide, opaque: list[Term], first: Pool, draws: int) -> LmGuide:
        """Each round learns from the last one's samples, where its errors have shown."""
        length, tilt, batches = self.prior.max_length, guide.opaque.log_tilt, [first.batch]
        # The user's own function is never a part of the policy, which must run without it.
        reads = all(classifier_of(term.name) for term in opaque)
        starts = sorted({0, length // 2, 3 * length // 4}) if reads else []
        weights = guide.opaque.weights
        goal = aim = sum(weight * self._goals[name] for name, weight in weights.items())
        for remaining in range(SCORE_ROUNDS, -1, -1):
            if (fit := fit_token_scores(batches, tilt, self.prior.base.embeddings, starts)) is None:
                break
            strength = None
            if self.target.reward:
                strength = 1.0
            elif weights and not guide.opaque.requirements:
                strength = _strength_for(aim, fit.predictions[: len(first)])
            guide = replace(guide, scores=fit.scores).with_settings(strength=strength)
            if remaining:
                proposal = Guided(self.prior, guide).given(self.wider)
                batches.append(proposal.sample(draws // SCORE_ROUNDS, self.generator))
                aim += goal - float(tilt(batches[-1]).mean())
        return guide

    def _with_final_weights(
        self, target: Target, proposal: LmPrior, drawn: Pool, first: Pool
    ) -> tuple[Target, list[str]]:
        """A prompt that has too few samples to show a feature would push λ up for the others."""
        if not self.moments:
            return target, []
        pooled = {x: _tilted(x, self._refitted(target, x, by_prompt=False)) for x in (drawn, first)}
        drawn = max(pooled, key=lambda pool: pooled[pool].ess)
        prompts = len(self.prior.contexts.inputs)
        chosen = min(max(int(effective_size(pooled[drawn].log_weights) / ESS_A_PROMPT), 1), prompts)
        if chosen == prompts:
            return self._refitted(target, drawn), []
        fewer = (self.prior if drawn is first else proposal).given(
            self.prior.contexts.first(chosen)
        )
        warning = (
            f"λ meets the moments on {chosen} of training's {prompts} prompts, since each needs "
            "many samples"
        )
        return self._refitted(target, self._draw(fewer, len(drawn))), [warning]

    def _log_z(self, pool: Pool) -> Tensor:
        """By prompt. One that has no weight yet gets the others' mean."""
        assert pool.batch.context is not None
        index, count = pool.batch.context.index, len(self.prior.contexts.inputs)
        log_z = torch.stack([pool.log_weights[index == each].logsumexp(0) for each in range(count)])
        log_z = log_z - torch.bincount(index, minlength=count).log()
        return log_z.where(log_z.isfinite(), log_z[log_z.isfinite()].mean())

    def _refitted(
        self, target: Target, drawn: Pool, cautious: Sequence[str] = (), by_prompt: bool = True
    ) -> Target:
        """With λ from weighted samples of r. The `cautious` features' weights move only a step."""
        if not self.moments:
            return target
        rest = _tilted(drawn, target.with_weights([0.0] * len(self.moments)))
        if not len(allowed := rest[rest.log_energy.isfinite()]):
            return target
        assert allowed.batch.context is not None
        prompts, order = (allowed.batch.context.index * by_prompt).sort(stable=True)
        columns = target.weighted_values(allowed.batch)[order], allowed.weights[order], prompts
        values, counts, contexts = (each.cpu().numpy() for each in columns)
        goals, before = np.array(self.moments), np.array([*target.weights.values()])
        samples = FeatureCounts(values, counts.clip(min=1e-300), contexts=contexts)
        steps, is_cautious = (
            solve_for(samples, goals) - before,
            np.isin([*target.weights], cautious),
        )
        # Where all samples agree, they tell only the direction.
        directions = is_cautious * MOST_STEP * np.sign(goals - values[0])
        steps = np.where(np.ptp(values, 0) > 0, steps, directions)
        steps = np.where(is_cautious, steps.clip(-MOST_STEP, MOST_STEP), steps)
        return target.with_weights((before + steps).tolist())


def _tilted(of_prior: Pool, target: Target) -> Pool:
    return replace(of_prior, log_energy=of_prior.log_energy + target.log_tilt(of_prior.batch))


def _strength_for(aim: float, predictions: np.ndarray) -> float:
    """At which the prior's samples, tilted by their predicted log tilt, have this mean of it."""

    def miss(strength: float) -> float:
        return float(softmax(strength * predictions) @ predictions) - aim

    if miss(0) >= 0 or miss(MOST_STRENGTH) <= 0:
        return 0.0 if miss(0) >= 0 else MOST_STRENGTH
    return float(brentq(miss, 0, MOST_STRENGTH))
