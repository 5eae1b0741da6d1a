"""Spaces that are small enough to list, where every figure is exact."""

import math
from collections.abc import Callable
from functools import partial

import torch

from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.sequences.batch import Batch, packed_type

MAX_LISTED = 1_500_000


def every_sequence(symbols: int, longest: int, shortest: int = 0) -> Batch:
    """By length, and then in the vocabulary's order, so that neighbours share their prefixes."""
    parts = []
    for length in range(shortest, longest + 1):
        numbers = torch.arange(symbols**length)
        tokens = torch.empty(len(numbers), length, dtype=packed_type(symbols))
        for position in range(length):
            tokens[:, position] = numbers // symbols ** (length - 1 - position) % symbols
        parts.append(Batch(tokens))
    return Batch.concat(parts)


def exact_pool(energy: LogEnergy, space: Batch) -> Pool:
    """Every sequence once, as if drawn uniformly, which makes each estimate exact."""
    log_energy = energy(space).double()
    return Pool(space, log_energy, torch.full_like(log_energy, -math.log(len(space))), len(space))


def listing(
    symbols: int, longest: int, shortest: int = 0, most: int = MAX_LISTED
) -> Callable[[], Batch] | None:
    """None where there are too many."""
    if longest * math.log(symbols) > math.log(most):
        return None
    count = sum(symbols**length for length in range(shortest, longest + 1))
    return partial(every_sequence, symbols, longest, shortest) if count <= most else None
