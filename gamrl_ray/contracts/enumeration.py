"""Comparing distributions on a space that is listed."""

import torch
from torch import Tensor

from gamrl_ray.sequences.batch import Batch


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
