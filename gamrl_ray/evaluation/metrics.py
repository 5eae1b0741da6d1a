"""What a policy is judged by, and the figures of the data, the prior and the energy."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gamrl_ray.evaluation.misses import Goals, Observed
from gamrl_ray.features.feature import Feature, measure_all
from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.model import Model
from gamrl_ray.models.sampler import Sampler, cross_entropy
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.training.problem import Problem

SAMPLES = 5000
TRUSTED_ESS = 100
# A frequency from a few hits inflates every ratio that it divides.
ENOUGH_HITS = 200


@dataclass(frozen=True)
class Evaluation:
    """A problem, and the evidence to judge its solutions by, which training never sees."""

    problem: Problem
    # A sample of p for each context that is assessed. An unconditional problem has one.
    references: list[Reference]
    features: dict[str, Feature] = field(default_factory=dict)
    data: Batch | None = None
    test: Batch | None = None
    goals: Goals = Goals()
    # Lists every sequence that p may give, if they are few.
    support: Callable[[], Batch] | None = None
    # p itself, where it can be sampled directly.
    exact_sampler: Sampler | None = None
    # How many samples of a model each figure takes, over all contexts.
    samples: int = SAMPLES
    # If so, no figure may call the energy on any more sequences than those.
    has_call_budget: bool = False
    # How many contexts the assessed ones were chosen from.
    population: int = 1
    # The same, on contexts that training never saw.
    unseen: "Evaluation | None" = None
    # What samples of the target are drawn from and then corrected, if it is not the policy.
    proposal: Model | None = None

    @property
    def reference(self) -> Reference:
        """The first context's."""
        return self.references[0]


def frequency(
    model: Sampler, event: Callable[[Batch], Tensor], most_samples: int, generator: torch.Generator
) -> float:
    hits = drawn = 0
    while hits < ENOUGH_HITS and drawn < most_samples:
        hits += int(event(model.sample(SAMPLES, generator)).sum())
        drawn += SAMPLES
    return hits / drawn


def observe(features: dict[str, Feature], samples: Batch | Pool) -> dict[str, Observed]:
    batch, weights = (
        (samples.batch, samples.weights) if isinstance(samples, Pool) else (samples, None)
    )
    columns = measure_all(list(features.values()), batch).T
    return {name: Observed.of(x, weights) for name, x in zip(features, columns, strict=True)}


def moments(source: str, observed: dict[str, Observed]) -> Point:
    return {f"moment_{source}:{name}": each.mean for name, each in observed.items()}


def moments_with_errors(source: str, observed: dict[str, Observed]) -> Point:
    """A flag that no sample shows is not known to be 0, so its error is one sample's share."""
    errors = {
        f"moment_{source}_error:{name}": each.error or float(each.weights @ each.weights)
        for name, each in observed.items()
    }
    return moments(source, observed) | errors


def divergence(
    reference: Reference,
    energy: LogEnergy,
    model: Sampler,
    generator: torch.Generator,
    n: int = SAMPLES,
) -> float:
    """KL(p‖model)."""
    cover, scores = reference.joined(model, Pool.draw(energy, model, n, generator))
    return max(cover.kl(scores), 0.0)


def assess_shared(evaluation: Evaluation, generator: torch.Generator) -> Point:
    """The figures of the data, the prior and the energy, which no algorithm changes."""
    target, pool = evaluation.problem.target, evaluation.reference.pool
    metrics = moments(
        "prior", observe(evaluation.features, target.prior.sample(evaluation.samples, generator))
    )
    metrics |= moments("ebm", observe(evaluation.features, pool))
    metrics["kl_prior"] = divergence(
        evaluation.reference, target, target.prior, generator, evaluation.samples
    )
    if evaluation.data is not None:
        metrics |= moments("data", observe(evaluation.features, evaluation.data))
    if evaluation.test is not None:
        metrics["ce_prior"] = cross_entropy(target.prior.log_prob(evaluation.test), evaluation.test)
        metrics["ce_ebm"] = cross_entropy(target(evaluation.test) - pool.log_z, evaluation.test)
    return metrics
