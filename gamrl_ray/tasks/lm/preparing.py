"""Fitting a language model's GAM. Its samples are costly, so automata steer them from the start."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gamrl_ray import progress
from gamrl_ray.energy.moments import FeatureCounts, solve_for
from gamrl_ray.energy.target import Target, Term
from gamrl_ray.energy.twisting import PASSES, CombinedAutomaton, MarkovChain
from gamrl_ray.errors import require
from gamrl_ray.inference.pool import Pool, effective_size
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.classes import TokenClasses, by_similarity
from gamrl_ray.models.pretrained.language_model import probabilities
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.twists.heads import EmbeddingHead, HeadScales
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.sequences.batch import Batch, Context

FIRST_TOKENS, MOST_CLASSES = 768, 4000
# Of a weight, in one small pass. A wild one would leave the next pass blind to the other side.
MOST_STEP = 4.0
ESS_A_PROMPT = 30
# Tokenizers differ in how they decode broken characters, so a table rules nothing out for certain.
RULED_OUT = -60.0


@dataclass(frozen=True)
class Fitted:
    target: Target
    prior: LmPrior
    scales: HeadScales
    # The automata's twist, or without any the prior.
    proposal: Model
    # A sample of p, and each prompt's log Z.
    pool: Pool
    log_z: Tensor
    # A weighted sample of r.
    from_prior: Pool
    warnings: list[str]


@dataclass(frozen=True)
class LmFitter:
    base: Causal
    ends: list[int]
    prompts: Context
    length: int
    # With weights of 0.
    terms: tuple[Term, ...]
    # For each weighted term.
    moments: list[float]
    generator: torch.Generator

    def fit(self, rollouts: int, draws: int) -> Fitted:
        with progress.stage("grouping the tokens"):
            prior, scales, found = self._grouped_prior()
        target, warnings = Target(prior, self.terms), list(found.warnings)
        covered, chain, passes = [term.name for term in found.covered], None, []
        proposal: Model = prior
        with progress.stage("fitting the automata"):
            for _ in range(PASSES if covered else 0):
                passes.append(Pool.draw(prior.log_prob, proposal, rollouts, self.generator))
                target = self._refitted(target, passes[-1], cautious=covered)
                chain = _chain(prior, target, found, chain, passes[-1].batch)
                proposal = Twisted(prior, chain.table, EmbeddingHead(scales, chain.table, 0))
        with progress.stage("fitting λ"):
            drawn = own = Pool.draw(prior.log_prob, proposal, draws, self.generator)
            if (chosen := self._prompts_for_weights(target, drawn)) < len(self.prompts.inputs):
                fewer = proposal.given(self.prompts.first(chosen))
                own = Pool.draw(prior.log_prob, fewer, draws, self.generator)
                warnings.append(
                    f"λ meets the moments on {chosen} of training's {len(self.prompts.inputs)} "
                    "prompts, since each needs many samples"
                )
            target = self._refitted(target, own)
        pool = replace(drawn, log_energy=drawn.log_energy + target.log_tilt(drawn.batch))
        require(
            pool.ess, f"none of {draws:,} samples meets the requirements: raise --size or --length"
        )
        if chain is not None:
            table = _chain(prior, target, found, chain).table
            proposal = Twisted(prior, table, EmbeddingHead(scales, table, 0))
        # A proposal that masks what a requirement rules out does not cover r. The first pass does.
        from_prior = passes[0] if any(term.weight is None for term in found.covered) else drawn
        log_z = self._log_z(pool)
        return Fitted(target, prior, scales, proposal, pool, log_z, from_prior, warnings)

    @torch.no_grad()
    def _grouped_prior(self) -> tuple[LmPrior, HeadScales, CombinedAutomaton]:
        """A first few samples tell which tokens are common, and the scale of the features."""
        tokens = torch.arange(len(self.base.embeddings), device=self.generator.device)
        coarse = TokenClasses.keeping_apart([tokens // 256], self.ends)
        plain = LmPrior(self.base, coarse, self.prompts, self.length)
        probe = plain.sample(max(4, FIRST_TOKENS // self.length), self.generator)
        frequencies, seen = torch.zeros_like(tokens).float(), []
        for part in probe.chunks(max(1, 256 // self.length)):
            counted = plain.class_ids(part)[2].T
            logits, features = self.base.forced(part, counted.shape[1])
            frequencies += probabilities(logits[counted]).sum(0)
            seen.append(features[counted])
        terms = Target(plain, self.terms).with_weights([1.0] * len(self.moments)).terms
        found = CombinedAutomaton.of(terms, probe, plain)
        labels = [by_similarity(self.base.embeddings, frequencies, self.generator)]
        labels.append(torch.tensor(found.automaton.classes, device=tokens.device))
        classes = TokenClasses.keeping_apart(labels, self.ends)
        if len(classes) > MOST_CLASSES:
            classes = TokenClasses.keeping_apart([tokens // 256, labels[1]], self.ends)
        prior, features = LmPrior(self.base, classes, self.prompts, self.length), torch.cat(seen)
        return prior, HeadScales.of(prior, features.mean(0), features.std(0) + 1e-6), found

    def _prompts_for_weights(self, target: Target, drawn: Pool) -> int:
        """A prompt that has too few samples to show a feature would push λ up for the others."""
        if (prompts := len(self.prompts.inputs)) == 1 or not self.moments:
            return prompts
        pooled = self._refitted(target, drawn, by_prompt=False)
        ess = effective_size(drawn.log_weights + pooled.log_tilt(drawn.batch))
        return min(max(int(ess / ESS_A_PROMPT), 1), prompts)

    def _log_z(self, pool: Pool) -> Tensor:
        """By prompt. One that has no weight yet gets the others' mean."""
        assert pool.batch.context is not None
        index, top = pool.batch.context.index, pool.log_weights.max()
        sums = top.new_zeros(len(self.prompts.inputs))
        sums.index_add_(0, index, (pool.log_weights - top).exp())
        log_z = (sums / torch.bincount(index, minlength=len(sums))).log() + top
        return log_z.where(log_z.isfinite(), log_z[log_z.isfinite()].mean())

    def _refitted(
        self, target: Target, drawn: Pool, cautious: Sequence[str] = (), by_prompt: bool = True
    ) -> Target:
        """With λ from weighted samples of r. The `cautious` features' weights move only a step."""
        allowed = drawn[target.allows(drawn.batch)]
        if not (self.moments and len(allowed)):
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


def _chain(
    prior: LmPrior,
    target: Target,
    found: CombinedAutomaton,
    before: MarkovChain | None,
    rollouts: Batch | None = None,
) -> MarkovChain:
    """Under the target's present weights, from all the rollouts so far."""
    terms = [
        x if x.weight is None else replace(x, weight=target.weights[x.name]) for x in found.covered
    ]
    chain = MarkovChain(
        prior, CombinedAutomaton.of(terms, Batch.of([]), prior).automaton, RULED_OUT
    )
    if before is not None:
        chain.sums += before.sums
    if rollouts is not None:
        chain.observe(rollouts)
    chain.update_table()
    return chain
