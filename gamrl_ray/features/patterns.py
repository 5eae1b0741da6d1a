"""Finding a pattern in a whole batch at once.

A pattern is one set of allowed tokens for each of its positions. Masks are `[position, sequence]`,
so that sliding the pattern along is slicing contiguous rows.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from gamrl_ray.sequences.batch import Batch

Pattern = Sequence[frozenset[int]]


def literal(tokens: Sequence[int]) -> Pattern:
    return [frozenset([token]) for token in tokens]


def _agreements(batch: Batch, pattern: Pattern) -> Iterator[Tensor]:
    """For each position of the pattern, whether the window at `[start, sequence]` fits there."""
    tokens = batch.padded_to(max(batch.width, len(pattern))).packed.T.contiguous()
    nothing = torch.zeros_like(tokens, dtype=torch.bool)
    masks = {
        allowed: reduce(torch.logical_or, (tokens == token for token in allowed), nothing)
        for allowed in set(pattern)
    }
    starts = len(tokens) - len(pattern) + 1
    return (masks[allowed][at : at + starts].byte() for at, allowed in enumerate(pattern))


def matches(batch: Batch, pattern: Pattern) -> Tensor:
    """1 where a match begins, as `[start, sequence]`."""
    first, *others = _agreements(batch, pattern)
    for agreement in others:
        first &= agreement
    return first


def contains(batch: Batch, pattern: Pattern) -> Tensor:
    return matches(batch, pattern).amax(0)


def ends_with(batch: Batch, pattern: Pattern) -> Tensor:
    # A sequence shorter than the pattern has no match at 0 either.
    last_start = (batch.lengths - len(pattern)).clamp(min=0)
    return matches(batch, pattern).gather(0, last_start[None])[0]


def distance(batch: Batch, pattern: Pattern) -> Tensor:
    """The fewest tokens that would have to change for the pattern to appear."""
    agreed = reduce(torch.add, (each.short() for each in _agreements(batch, pattern)))
    return len(pattern) - agreed.amax(0)
