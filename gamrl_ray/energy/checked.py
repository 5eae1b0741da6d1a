"""A user's energy and prior, held to what the rest of the product relies on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from gamrl_ray.errors import UserError, require
from gamrl_ray.models.devices import choose_device
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch

DeviceName = Literal["auto", "cpu", "cuda"]
Result = TypeVar("Result")


@dataclass
class Placement:
    """The device that a user's code takes its input on, which need not be the run's."""

    device: DeviceName = "auto"

    def call(self, work: Callable[[torch.device], Result], own: torch.device) -> Result:
        """Try the run's `own` device first. If only the other works, keep to that."""
        if self.device != "auto":
            return work(choose_device(self.device))
        try:
            return work(own)
        except (RuntimeError, TypeError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError) or not torch.cuda.is_available():
                raise
            other: DeviceName = "cuda" if own.type == "cpu" else "cpu"
            result = work(torch.device(other))
            self.device = other
            return result

    def scores(self, function: Callable[[Batch], Any], batch: Batch, source: str) -> Tensor:
        values = self.call(lambda device: function(batch.to(device)), batch.device)
        try:
            numbers = torch.as_tensor(values, dtype=torch.float64).to(batch.device)
        except (TypeError, ValueError):
            raise UserError(f"{source} gave a {type(values).__name__}, not numbers") from None
        require(
            numbers.shape == (len(batch),),
            f"{source} gave the shape {tuple(numbers.shape)} for {len(batch)} sequences; it must "
            "give one number for each",
        )
        require(
            (numbers < math.inf).all(),
            f"{source} gave NaN or +inf; use -inf for a probability of 0",
        )
        return numbers


@dataclass(frozen=True)
class CheckedEnergy:
    """P is 0 below `min_length`. The function always sees batches that are `max_length` wide."""

    function: Callable[..., Any]
    min_length: int
    max_length: int
    placement: Placement = field(default_factory=Placement)

    @torch.no_grad()
    def __call__(self, batch: Batch, *beta: float) -> Tensor:
        return torch.cat([self._of(piece, beta) for piece in batch.pieces(self.max_length)])

    def _of(self, batch: Batch, beta: tuple[float, ...]) -> Tensor:
        result = torch.full((len(batch),), -math.inf, dtype=torch.float64, device=batch.device)
        allowed = batch.lengths >= self.min_length
        if allowed.any():
            shown = Batch(batch[allowed].padded_to(self.max_length).tokens)
            result[allowed] = self.placement.scores(
                lambda placed: self.function(placed, *beta), shown, "the energy"
            )
        return result


@dataclass(frozen=True)
class CheckedPrior:
    prior: Sampler
    symbols: int
    max_length: int
    placement: Placement = field(default_factory=Placement)

    @torch.no_grad()
    def sample(self, n: int, generator: torch.Generator) -> Batch:
        def draw(device: torch.device) -> Batch:
            if device.type == generator.device.type:
                return self.prior.sample(n, generator)
            seed = torch.randint(2**62, (), generator=generator, device=generator.device)
            return self.prior.sample(n, torch.Generator(device).manual_seed(int(seed)))

        batch = self.placement.call(draw, generator.device)
        require(isinstance(batch, Batch) and len(batch) == n, "the prior must give a Batch of n")
        require((batch.packed < self.symbols).all(), "the prior gave a token past the vocabulary")
        batch = batch.trimmed().pack(self.symbols).to(generator.device)
        require(batch.width <= self.max_length, "the prior gave a sequence past max_length")
        return batch

    @torch.no_grad()
    def log_prob(self, batch: Batch) -> Tensor:
        shown = (piece.padded_to(self.max_length) for piece in batch.pieces(self.max_length))
        source = "the prior's log_prob"
        return torch.cat([self.placement.scores(self.prior.log_prob, x, source) for x in shown])
