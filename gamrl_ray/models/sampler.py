"""What the rest of the product needs of a distribution over sequences."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gamrl_ray.sequences.batch import Batch


class Sampler(Protocol):
    """A normalised distribution over sequences. A prior of your own needs these two methods."""

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        """Draw `n` sequences on `generator.device`, with all randomness from `generator`."""

    def log_prob(self, batch: Batch) -> Tensor:
        """The log-probability of each whole sequence, in nats."""


def sample_scored(model: Sampler, n: int, generator: torch.Generator) -> tuple[Batch, Tensor]:
    """Samples and their log-probabilities, in one pass where the model allows it."""
    if hasattr(model, "sample_scored"):
        scored: tuple[Batch, Tensor] = model.sample_scored(n, generator)
        return scored
    with torch.no_grad():
        batch = model.sample(n, generator)
        return batch, model.log_prob(batch).double()


@dataclass(frozen=True)
class EvenMixture:
    first: Sampler
    second: Sampler

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        heads = int((torch.rand(n, generator=generator, device=generator.device) < 0.5).sum())
        parts = [(self.first, heads), (self.second, n - heads)]
        return Batch.concat([model.sample(count, generator) for model, count in parts if count])

    def log_prob(self, batch: Batch) -> Tensor:
        first, second = self.first.log_prob(batch), self.second.log_prob(batch)
        return torch.logaddexp(first.double(), second.double()) - math.log(2)


def cross_entropy(log_probs: Tensor, batch: Batch) -> float:
    """Nats per token, the end token included."""
    return -float(log_probs.double().sum() / (batch.lengths.sum() + len(batch)))
