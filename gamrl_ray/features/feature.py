"""A feature φ: a number for each sequence and its context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.features.automata import Automaton
from gamrl_ray.sequences.batch import Batch

Span = Callable[[int], tuple[float, float]]


def zero_to_one(length: int) -> tuple[float, float]:
    return 0, 1


@dataclass(frozen=True)
class Feature:
    measure: Callable[[Batch], Tensor]
    # The least and greatest value at a given length, which rejection sampling needs for a bound.
    span: Span | None = zero_to_one
    # Builds the same function as a finite automaton, or raises NoAutomaton.
    automaton: Callable[[], Automaton] | None = None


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
    build = inner.automaton
    return Feature(
        lambda batch: 1 - inner.measure(batch).double(),
        automaton=(lambda: build().scaled(-1, 1)) if build else None,
    )


def length(power: int, symbols: int) -> Feature:
    return Feature(
        lambda batch: batch.lengths**power,
        lambda length: (length**power, length**power),
        partial(Automaton.of_length, symbols, lambda lengths: lengths**power),
    )
