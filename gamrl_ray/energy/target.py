"""The target p = P/Z. P is a GAM, r(x) · exp⟨λ, φ(x)⟩, or an energy that is given."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gamrl_ray.features.automata import Automaton, NoAutomaton
from gamrl_ray.features.feature import Feature, measure_all
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch

# Easier log-energies, which approach the true one as β rises from 0.
EnergyPath = Callable[[Batch, float], Tensor]


@dataclass(frozen=True)
class Term:
    """A feature and its weight λ. Without a weight it is a requirement: P is 0 wherever it is 0."""

    name: str
    feature: Feature
    weight: float | None = None

    def automaton(self, probe: Batch) -> Automaton | None:
        """It is first tried on the `probe`, since a tokenizer may decode in a way of its own."""
        if self.feature.automaton is None:
            return None
        automaton, values = self.feature.automaton(), self.feature.measure(probe).double()
        if not np.allclose(automaton.values(probe.tokens.cpu().numpy()), values.cpu().numpy()):
            raise NoAutomaton("it disagrees with the feature on some samples")
        return automaton.as_requirement() if self.weight is None else automaton.scaled(self.weight)


@dataclass(frozen=True)
class Target:
    """Calling it gives log P of each sequence, in float64."""

    # Where the energy is given, this is only the first proposal.
    prior: Sampler
    # The tilt, log P - log r. Beside a given energy, they only serve a twist's automata.
    terms: tuple[Term, ...] = ()
    energy: LogEnergy | None = None
    # A given energy's upper bound on log P - log r.
    given_bound: float | None = None
    path: EnergyPath | None = None
    # Estimates of log Z, as `[context]`. Dividing by them gives every context the same mass.
    log_z_by_context: Tensor | None = None
    # A reward with the weight 1/β. It is part of the tilt, and has no moment to meet.
    reward: Term | None = None

    @property
    def features(self) -> dict[str, Feature]:
        return {term.name: term.feature for term in self.terms}

    @property
    def weights(self) -> dict[str, float]:
        return {term.name: term.weight for term in self.terms if term.weight is not None}

    @property
    def requirements(self) -> dict[str, Feature]:
        return {term.name: term.feature for term in self.terms if term.weight is None}

    def with_weights(self, weights: Iterable[float]) -> "Target":
        """In the order of `weights`."""
        given = iter(weights)
        terms = (x if x.weight is None else replace(x, weight=next(given)) for x in self.terms)
        return replace(self, terms=tuple(terms))

    def weighted_values(self, batch: Batch) -> Tensor:
        """φ as `[sequence, feature]`, in the order of `weights`."""
        return measure_all([x.feature for x in self.terms if x.weight is not None], batch)

    def allows(self, batch: Batch) -> Tensor:
        """Whether each sequence meets every requirement."""
        return (measure_all([*self.requirements.values()], batch) != 0).all(1)

    @property
    def kl_coef(self) -> float:
        """β. Without a reward, the whole tilt is one with β = 1."""
        return 1 / self.reward.weight if self.reward and self.reward.weight else 1.0

    def rewards(self, batch: Batch) -> Tensor:
        assert self.reward is not None
        return self.reward.feature.measure(batch).double()

    def log_tilt(self, batch: Batch) -> Tensor:
        values = self.weighted_values(batch)
        tilt = values @ values.new_tensor([*self.weights.values()])
        if self.reward:
            tilt = tilt + self.rewards(batch) / self.kl_coef
        if self.log_z_by_context is not None and batch.context:
            tilt = tilt - self.log_z_by_context[batch.context.index]
        return tilt.masked_fill(~self.allows(batch), -math.inf)

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        if self.energy is not None:
            return self.energy(batch).double()
        if hasattr(self.prior, "in_context"):
            batch = self.prior.in_context(batch)
        return self.prior.log_prob(batch) + self.log_tilt(batch)

    def knowing(self, batch: Batch, model: Sampler, log_probs: Tensor) -> Tensor:
        """log P(x) where a model's `log_probs` are known, which saves work if it is the prior."""
        is_prior = self.energy is None and model is self.prior
        return log_probs + self.log_tilt(batch) if is_prior else self(batch)

    def log_bound(self, max_length: int) -> float | None:
        """An upper bound on log P - log r, if one is given or every feature has a known range."""
        if self.energy is not None:
            return self.given_bound
        by_length = [0.0] * (max_length + 1)
        for term in (*self.terms, *filter(None, [self.reward])):
            if (weight := term.weight) is None:
                continue
            if (span := term.feature.span) is None:
                return None
            for length in range(max_length + 1):
                by_length[length] += max(weight * value for value in span(length))
        scales = self.log_z_by_context
        return max(by_length) - (0.0 if scales is None else float(scales.min()))


def gam_terms(
    parse: Callable[[str], Feature],
    specs: dict[str, str],
    weights: dict[str, float],
    required: Iterable[str] = (),
) -> tuple[Term, ...]:
    """From the weighted features' specs and λ by name, and the requirements' specs."""
    terms = [Term(name, parse(spec), weights.get(name, 0.0)) for name, spec in specs.items()]
    return (*terms, *(Term(spec, parse(spec)) for spec in required))
