"""The global autoregressive model, P(x) = r(x) · exp⟨λ, φ(x)⟩."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray.features.specs import Feature, measure_all
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch


def satisfies(required: tuple[Feature, ...], batch: Batch) -> Tensor:
    return (measure_all(required, batch) != 0).all(1)


@dataclass(frozen=True)
class Gam:
    prior: Sampler
    features: tuple[Feature, ...]
    weights: tuple[float, ...]
    # P(x) is 0 wherever one of these is.
    required: tuple[Feature, ...] = ()

    def log_tilt(self, batch: Batch) -> Tensor:
        """log P(x) - log r(x)."""
        values = measure_all(self.features, batch)
        tilt = values @ values.new_tensor(self.weights)
        return tilt.masked_fill(~satisfies(self.required, batch), -math.inf)

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        return self.prior.log_prob(batch) + self.log_tilt(batch)

    def given(self, batch: Batch, model: Sampler, log_probs: Tensor) -> Tensor:
        """log P(x) where a model's `log_probs` are known, which saves work if it is the prior."""
        return log_probs + self.log_tilt(batch) if model is self.prior else self(batch)

    def log_bound(self, max_length: int) -> float | None:
        """An upper bound on the tilt, if every feature has a known range."""
        by_length = [0.0] * (max_length + 1)
        for feature, weight in zip(self.features, self.weights, strict=True):
            if feature.span is None:
                return None
            for length in range(max_length + 1):
                by_length[length] += max(weight * value for value in feature.span(length))
        return max(by_length)
