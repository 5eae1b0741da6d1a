"""A user's energy and prior, held to what the rest of the product relies on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch


def _one_number_each(values: Any, batch: Batch, source: str) -> Tensor:
    numbers = torch.as_tensor(values, dtype=torch.float64, device=batch.device)
    require(
        numbers.shape == (len(batch),),
        f"{source} gave the shape {tuple(numbers.shape)} for {len(batch)} sequences; it must give "
        "one number for each",
    )
    require(
        (numbers < math.inf).all(), f"{source} gave NaN or +inf; use -inf for a probability of 0"
    )
    return numbers


@dataclass(frozen=True)
class CheckedEnergy:
    """P is 0 below `min_length`. The function always sees batches that are `max_length` wide."""

    function: Callable[..., Any]
    min_length: int
    max_length: int

    @torch.no_grad()
    def __call__(self, batch: Batch, *beta: float) -> Tensor:
        result = torch.full((len(batch),), -math.inf, dtype=torch.float64, device=batch.device)
        allowed = batch.lengths >= self.min_length
        if allowed.any():
            shown = batch[allowed].padded_to(self.max_length)
            result[allowed] = _one_number_each(self.function(shown, *beta), shown, "the energy")
        return result


@dataclass(frozen=True)
class CheckedPrior:
    prior: Sampler
    max_length: int

    @torch.no_grad()
    def sample(self, n: int, generator: torch.Generator) -> Batch:
        batch = self.prior.sample(n, generator)
        require(isinstance(batch, Batch) and len(batch) == n, "the prior must give a Batch of n")
        batch = batch.trimmed().to(generator.device)
        require(batch.width <= self.max_length, "the prior gave a sequence past max_length")
        return batch

    @torch.no_grad()
    def log_prob(self, batch: Batch) -> Tensor:
        shown = batch.padded_to(self.max_length)
        return _one_number_each(self.prior.log_prob(shown), shown, "the prior's log_prob")
