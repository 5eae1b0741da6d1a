"""Which look-aheads guide a language model towards its target, prompt by prompt.

A flag with a moment is met by a mixture: its value is drawn first, and is then a requirement.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from gamrl_ray.energy.lookahead import lookahead_of
from gamrl_ray.energy.target import Target, Term
from gamrl_ray.energy.token_scores import TokenScores
from gamrl_ray.energy.twisting import CombinedAutomaton
from gamrl_ray.errors import require
from gamrl_ray.features.feature import measure_all, negated
from gamrl_ray.models.pretrained.guided import Lookahead
from gamrl_ray.models.pretrained.markov import MarkovModel
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.sequences.batch import Batch, Prompt

# Each takes up to 16 MB, besides its automaton.
KEPT_LOOKAHEADS = 64
# The log-share of a component that nothing can meet.
NO_SHARE = -80.0


@dataclass(frozen=True)
class GuideSettings:
    # The terms that have automata, and of those the flags that the mixture draws.
    covered: list[str]
    mixed: list[str]
    # Of each component, whose number has a bit for each of those flags.
    shares: list[float]
    # λ, as it stood when the look-aheads were made.
    weights: dict[str, float]
    # Of the automata's `Lookahead`, and the strength of the token scores.
    sharpness: float = 1.0
    adaptation: float = 0.0
    strength: float | None = None


@dataclass(frozen=True, eq=False)
class LmGuide:
    prior: LmPrior
    target: Target
    markov: MarkovModel
    settings: GuideSettings
    scores: TokenScores | None = None
    # Shared with the guides that `replace` makes of this one.
    _built: OrderedDict[object, Lookahead] = field(default_factory=OrderedDict)

    def __deepcopy__(self, memo: object) -> "LmGuide":
        return self

    def with_settings(self, **changes: object) -> "LmGuide":
        return replace(self, settings=replace(self.settings, **changes))  # type: ignore[arg-type]

    @cached_property
    def _terms(self) -> list[Term]:
        weights = self.settings.weights
        return [
            replace(x, weight=x.weight if x.weight is None else weights[x.name])
            for x in self.target.terms
        ]

    @cached_property
    def covered(self) -> list[Term]:
        return [term for term in self._terms if term.name in self.settings.covered]

    @cached_property
    def opaque(self) -> Target:
        """The part of the tilt that has no automaton."""
        terms = tuple(term for term in self._terms if term.name not in self.settings.covered)
        return Target(self.prior, terms, reward=self.target.reward)

    @cached_property
    def _flags(self) -> list[Term]:
        return [x for x in self.covered if x.weight is not None and x.name in self.settings.mixed]

    @cached_property
    def _fixed(self) -> list[Term]:
        return [x for x in self.covered if x.weight is None or x.name not in self.settings.mixed]

    @property
    def has_only_requirements(self) -> bool:
        """A power of ψ then changes when they are met, and leaves the tilt alone."""
        return all(term.weight is None for term in self._fixed)

    def component_of(self, batch: Batch) -> Tensor:
        flags = measure_all([term.feature for term in self._flags], batch).long()
        return (flags << torch.arange(len(self._flags), device=batch.device)).sum(1)

    def _constraints(self, prompt: Prompt, component: int) -> Lookahead:
        varies = any(term.feature.given for term in self.covered)
        key = prompt if varies else None, component, *(term.weight for term in self._fixed)
        if key not in self._built:
            flags = [
                Term(x.name, x.feature if component >> bit & 1 else negated(x.feature))
                for bit, x in enumerate(self._flags)
            ]
            terms = [replace(x, feature=x.feature.at(prompt)) for x in (*flags, *self._fixed)]
            found = CombinedAutomaton.of(
                terms, Batch.of([]), self.prior.symbols, self.prior.max_length, bounded=False
            )
            # Without its automaton a component would overlap the others, and its density be wrong.
            require(
                found.covered[: len(flags)] == terms[: len(flags)],
                f"the automaton for {', '.join(self.settings.mixed)} is too large for this prompt",
            )
            self._built[key] = lookahead_of(
                found.automaton, self.markov, self.prior.max_length, self.prior.device
            )
            if len(self._built) > KEPT_LOOKAHEADS:
                self._built.popitem(last=False)
        self._built.move_to_end(key)
        return self._built[key]

    @cached_property
    def _of_scores(self) -> tuple[Lookahead, ...]:
        if self.scores is None:
            return ()
        shape = self.markov, self.prior.max_length
        return (
            self.scores.lookahead(
                *shape, self.opaque.log_tilt, self.settings.strength, self.prior.device
            ),
        )

    def lookaheads(self, prompt: Prompt, component: int) -> tuple[Lookahead, ...]:
        if not self.covered:
            return self._of_scores
        tuning = self.settings.sharpness, self.settings.adaptation
        return _tuned(self._constraints(prompt, component), *tuning), *self._of_scores

    def _possible(self, prompt: Prompt) -> list[bool]:
        parts = range(len(self.settings.shares))
        return [not self.covered or self._constraints(prompt, each).can_be_met for each in parts]

    def can_meet(self, prompt: Prompt) -> bool:
        return any(self._possible(prompt))

    def log_shares(self, prompt: Prompt) -> list[float]:
        shares = np.array(self.settings.shares) * self._possible(prompt) + math.exp(NO_SHARE)
        return list(np.log(shares / shares.sum()).tolist())


@lru_cache(maxsize=16)
def _tuned(lookahead: Lookahead, sharpness: float, adaptation: float) -> Lookahead:
    """The same object for all the prompts that share it, so that their steps are taken together."""
    return replace(lookahead, sharpness=sharpness, adaptation=adaptation)
