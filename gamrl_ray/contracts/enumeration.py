"""Spaces so small that every probability is exact."""

from itertools import product

import torch
from torch import Tensor

from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.sequences.batch import Batch


def every_sequence(symbols: int, longest: int, shortest: int = 0) -> Batch:
    lengths = range(shortest, longest + 1)
    return Batch.of([row for n in lengths for row in product(range(symbols), repeat=n)])


def exact_pool(energy: LogEnergy, space: Batch) -> Pool:
    """Every sequence once, as if drawn uniformly, which makes each estimate exact."""
    uniform = torch.full((len(space),), 1 / len(space), dtype=torch.float64).log()
    return Pool(space, energy(space).double(), uniform, len(space))


def shares(samples: Batch, space: Batch) -> Tensor:
    place = {tuple(row): n for n, row in enumerate(space.rows())}
    found = torch.tensor([place[tuple(row)] for row in samples.rows()])
    return torch.bincount(found, minlength=len(space)).double() / len(samples)


def total_variation(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().sum() / 2)


def expect(condition: object, failure: str) -> None:
    """Unlike `assert`, this holds under python -O."""
    if not condition:
        raise AssertionError(failure)
