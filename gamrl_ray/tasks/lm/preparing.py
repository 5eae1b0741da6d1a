"""Fitting a language model's GAM. Its samples are costly, so automata steer them from the start."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gamrl_ray import progress
from gamrl_ray.energy.gam import Gam, satisfies
from gamrl_ray.energy.moments import Tally, solve_for
from gamrl_ray.energy.tilt import Term
from gamrl_ray.errors import require
from gamrl_ray.features.specs import Feature, measure_all
from gamrl_ray.inference.pool import Pool, effective_size
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.classes import TokenClasses, by_similarity
from gamrl_ray.models.pretrained.policy import LmPolicy, probabilities
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.twisted import HeadInputs, LmTwisted
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.training.twisting import PASSES, Chain, summed

FIRST_TOKENS, MOST_CLASSES = 768, 4000
# Of a weight, in one small pass. A wild one would leave the next pass blind to the other side.
MOST_STEP = 4.0
# With several prompts, λ and each prompt's Z are solved for in turn.
MOST_TURNS, ESS_A_PROMPT = 200, 30


@dataclass(frozen=True)
class Fitted:
    gam: Gam
    prior: LmPrior
    inputs: HeadInputs
    # The automata's twist, or without any the prior.
    proposal: LmPolicy
    # A sample of p, for which λ was fitted, and each prompt's log Z.
    pool: Pool
    log_z: Tensor
    # A weighted sample of r.
    from_prior: Pool
    warnings: list[str]


@dataclass(frozen=True)
class LmFitter:
    base: Causal
    ends: list[int]
    prompts: Batch
    length: int
    features: dict[str, Feature]
    targets: dict[str, float]
    required: dict[str, Feature]
    generator: torch.Generator

    def fit(self, rollouts: int, draws: int) -> Fitted:
        with progress.stage("grouping the tokens"):
            prior, inputs, covered, warnings = self._prior()
        weights = dict.fromkeys(self.features, 0.0)
        proposal: LmPolicy = prior
        chain, samples = None, []
        with progress.stage("fitting the automata"):
            for _ in range(PASSES if covered else 0):
                drawn = Pool.draw(prior.log_prob, proposal, rollouts, self.generator)
                samples.append(drawn)
                weights = self._weights(drawn, weights, [term.name for term in covered])
                chain = self._chain(prior, covered, weights, chain, drawn.batch)
                proposal = LmTwisted(prior, chain.table, inputs, 0)
        with progress.stage("fitting λ"):
            drawn = Pool.draw(prior.log_prob, proposal, draws, self.generator)
            chosen = self._prompts_for_weights(prior, drawn, weights)
            own = drawn
            if chosen < len(self.prompts):
                fewer = proposal.given(self.prompts[:chosen])
                own = Pool.draw(prior.log_prob, fewer, draws, self.generator)
                warnings.append(
                    f"λ meets the moments on {chosen} of training's {len(self.prompts)} prompts, "
                    "since each needs many samples"
                )
            weights = self._weights(own, weights, [])
        gam = self._gam(prior, weights)
        pool = replace(drawn, log_energy=drawn.log_energy + gam.log_tilt(drawn.batch))
        require(
            pool.ess, f"none of {draws:,} samples meets the requirements: raise --size or --length"
        )
        if chain is not None:
            proposal = LmTwisted(
                prior, self._chain(prior, covered, weights, chain).table, inputs, 0
            )
        # A proposal that masks what a requirement rules out does not cover r. The first pass does.
        from_prior = samples[0] if any(term.weight is None for term in covered) else drawn
        log_z = self._log_z(pool.batch, pool.log_weights)
        return Fitted(gam, prior, inputs, proposal, pool, log_z, from_prior, warnings)

    def _prompts_for_weights(self, prior: LmPrior, drawn: Pool, weights: dict[str, float]) -> int:
        """A prompt that has too few samples to show a feature would push λ up for the others."""
        if len(self.prompts) == 1 or not self.features:
            return len(self.prompts)
        as_one = Batch(drawn.batch.packed, Context.each(self.prompts[:1], len(drawn)))
        gam = self._gam(prior, self._weights(replace(drawn, batch=as_one), weights, []))
        ess = effective_size(drawn.log_weights + gam.log_tilt(drawn.batch))
        return min(max(int(ess / ESS_A_PROMPT), 1), len(self.prompts))

    def _gam(self, prior: LmPrior, weights: dict[str, float]) -> Gam:
        features, required = (tuple(each.values()) for each in (self.features, self.required))
        return Gam(prior, features, tuple(weights.values()), required)

    @torch.no_grad()
    def _prior(self) -> tuple[LmPrior, HeadInputs, list[Term], list[str]]:
        """A first few samples tell which tokens are common, and the scale of the features."""
        tokens = torch.arange(len(self.base.embeddings), device=self.prompts.device)
        coarse = TokenClasses.keeping_apart([tokens // 256], self.ends)
        plain = LmPrior(self.base, coarse, self.prompts, self.length)
        probe = plain.sample(max(4, FIRST_TOKENS // self.length), self.generator)
        frequencies, seen = torch.zeros_like(tokens).float(), []
        for part in probe.chunks(max(1, 256 // self.length)):
            counted = plain.class_ids(part)[2].T
            logits, features = self.base.forced(part, counted.shape[1])
            frequencies += probabilities(logits[counted]).sum(0)
            seen.append(features[counted])
        terms = [Term(name, feature, None) for name, feature in self.required.items()]
        terms += [Term(name, feature, 1.0) for name, feature in self.features.items()]
        total, covered, warnings = summed(terms, probe, len(tokens), self.length)
        labels = [by_similarity(self.base.embeddings, frequencies, self.generator)]
        labels.append(torch.tensor(total.classes, device=tokens.device))
        classes = TokenClasses.keeping_apart(labels, self.ends)
        if len(classes) > MOST_CLASSES:
            classes = TokenClasses.keeping_apart([tokens // 256, labels[1]], self.ends)
        prior, features = LmPrior(self.base, classes, self.prompts, self.length), torch.cat(seen)
        inputs = HeadInputs.of(prior, features.mean(0), features.std(0) + 1e-6)
        return prior, inputs, covered, warnings

    def _chain(
        self,
        prior: LmPrior,
        covered: list[Term],
        weights: dict[str, float],
        before: Chain | None,
        batch: Batch | None = None,
    ) -> Chain:
        """Under these weights, from all the rollouts so far."""
        terms = [x if x.weight is None else replace(x, weight=weights[x.name]) for x in covered]
        total = summed(terms, Batch.of([]), prior.symbols, self.length)[0]
        by_class = total.classes[prior.classes.representatives[1:].cpu().numpy()]
        chain = Chain(replace(total, classes=by_class), self.length, prior.device)
        if before is not None:
            chain.sums += before.sums
        for part in batch.chunks(64) if batch else ():
            inputs, _, counted = prior.class_ids(part)
            chain.observe(inputs, counted, prior.trace(part).log_masses.exp())
        chain.table.rises.data = chain.rises()
        return chain

    def _log_z(self, batch: Batch, log_weights: Tensor) -> Tensor:
        """By prompt. One that has no weight yet gets the others' mean."""
        assert batch.context is not None
        index, top = batch.context.index, log_weights.max()
        sums = log_weights.new_zeros(len(self.prompts)).index_add(
            0, index, (log_weights - top).exp()
        )
        log_z = (sums / torch.bincount(index, minlength=len(sums))).log() + top
        return log_z.where(log_z.isfinite(), log_z[log_z.isfinite()].mean())

    def _weights(
        self, drawn: Pool, before: dict[str, float], probed: list[str]
    ) -> dict[str, float]:
        """λ, from weighted samples of r. The moments are means over the prompts."""
        allowed = satisfies(tuple(self.required.values()), drawn.batch)
        if not (self.features and allowed.any()):
            return before
        assert drawn.batch.context is not None
        index, values = (
            drawn.batch.context.index,
            measure_all([*self.features.values()], drawn.batch),
        )
        log_weights = drawn.log_weights.masked_fill(~allowed, -math.inf)
        targets, weights = np.array([*self.targets.values()]), np.array([*before.values()])
        shown = values[allowed].cpu().numpy()
        for _ in range(MOST_TURNS):
            log_z = self._log_z(drawn.batch, log_weights + values @ values.new_tensor(weights))
            counts = (log_weights - log_z[index]).softmax(0).clamp(min=1e-300)[allowed]
            last, weights = weights, solve_for(Tally(shown, counts.cpu().numpy(), 1), targets)
            if np.allclose(last, weights, rtol=1e-4, atol=1e-6):
                break
        found = dict(zip(self.features, weights.tolist(), strict=True))
        for name, column in zip(self.features, shown.T, strict=True):
            step = found[name] - before[name]
            if not np.ptp(column):  # these samples say nothing of it but a direction
                step = (name in probed) * MOST_STEP * float(np.sign(self.targets[name] - column[0]))
            found[name] = before[name] + (
                np.clip(step, -MOST_STEP, MOST_STEP).item() if name in probed else step
            )
        return found
