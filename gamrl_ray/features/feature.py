"""A feature φ: a number for each sequence and its context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.features.automata import Automaton
from gamrl_ray.sequences.batch import Batch, Prompt

Span = Callable[[int], tuple[float, float]]
KEPT_PROMPTS = 128


def zero_to_one(length: int) -> tuple[float, float]:
    return 0, 1


@dataclass(frozen=True)
class Feature:
    measure: Callable[[Batch], Tensor]
    # The least and greatest value at a given length, which rejection sampling needs for a bound.
    span: Span | None = zero_to_one
    # Builds the same function as a finite automaton, or raises NoAutomaton.
    automaton: Callable[[], Automaton] | None = None
    # If it differs from prompt to prompt: the feature for one of them.
    given: Callable[[Prompt], "Feature"] | None = None

    def at(self, prompt: Prompt) -> "Feature":
        return self.given(prompt) if self.given else self


def measure_all(features: Sequence[Feature], batch: Batch) -> Tensor:
    """φ as `[sequence, feature]`."""
    values = torch.empty(len(features), len(batch), dtype=torch.float64, device=batch.device)
    start = 0
    for piece in batch.pieces():
        for row, feature in zip(values, features, strict=True):
            row[start : start + len(piece)] = feature.measure(piece)
        start += len(piece)
    return values.T


def on_device_of(batch: Batch, values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=batch.device)


def negated(inner: Feature) -> Feature:
    require(inner.span is zero_to_one, "not: needs a feature that lies between 0 and 1")
    if inner.given:
        return by_prompt(lambda prompt: negated(inner.at(prompt)))
    build = inner.automaton
    return Feature(
        lambda batch: 1 - inner.measure(batch).double(),
        automaton=(lambda: build().scaled(-1, 1)) if build else None,
    )


def all_of(features: Sequence[Feature], symbols: int) -> Feature:
    """1 where none of them is 0."""

    def automaton() -> Automaton:
        total = Automaton.of_length(symbols, np.zeros_like)
        for build in filter(None, builders):
            total = total + build().as_requirement()
        return replace(total, finals=np.exp(total.finals))

    builders = [each.automaton for each in features]
    return Feature(
        lambda batch: (measure_all(features, batch) != 0).all(1),
        automaton=cache(automaton) if all(builders) else None,
    )


def by_prompt(feature_for: Callable[[Prompt], Feature], span: Span | None = zero_to_one) -> Feature:
    given = lru_cache(maxsize=KEPT_PROMPTS)(feature_for)

    def measure(batch: Batch) -> Tensor:
        require(batch.context, "this feature needs a prompt, which only the lm task has")
        assert batch.context is not None
        values = torch.zeros(len(batch), dtype=torch.float64, device=batch.device)
        for index in batch.context.index.unique().tolist():
            rows = batch.context.index == index
            values[rows] = given(batch.context.prompt(index)).measure(batch[rows]).double()
        return values

    return Feature(measure, span, given=given)


def length(power: int, symbols: int) -> Feature:
    return Feature(
        lambda batch: batch.lengths**power,
        lambda length: (length**power, length**power),
        partial(Automaton.of_length, symbols, lambda lengths: lengths**power),
    )
