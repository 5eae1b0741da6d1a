"""The figures that every run of a distribution-matching task reports."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gamrl_ray.algorithms.problem import Problem
from gamrl_ray.energy.features import Feature, measure_all
from gamrl_ray.energy.pool import Pool
from gamrl_ray.energy.reference import Reference
from gamrl_ray.models.network import Network
from gamrl_ray.models.sampler import Sampler, cross_entropy
from gamrl_ray.records import Point
from gamrl_ray.sequences.batch import Batch

SAMPLES = 5000
TRUSTED_ESS = 100
# A frequency from a few hits inflates every ratio that it divides.
ENOUGH_HITS = 200


@dataclass(frozen=True)
class Study:
    """A problem, and the evidence to judge its solutions by, which training never sees."""

    problem: Problem
    reference: Reference
    features: dict[str, Feature] = field(default_factory=dict)
    data: Batch | None = None
    test: Batch | None = None


def frequency(
    model: Sampler, event: Callable[[Batch], Tensor], most_samples: int, generator: torch.Generator
) -> float:
    hits = drawn = 0
    while hits < ENOUGH_HITS and drawn < most_samples:
        hits += int(event(model.sample(SAMPLES, generator)).sum())
        drawn += SAMPLES
    return hits / drawn


def moments(source: str, features: dict[str, Feature], samples: Batch | Pool) -> Point:
    if isinstance(samples, Pool):
        means = samples.expect(measure_all(list(features.values()), samples.batch))
    else:
        means = measure_all(list(features.values()), samples).mean(0)
    return {f"moment_{source}:{k}": v for k, v in zip(features, means.tolist(), strict=True)}


def energy_cross_entropy(problem: Problem, log_z: float, batch: Batch) -> float:
    return cross_entropy(problem.energy(batch) - log_z, batch)


def assess_shared(study: Study, generator: torch.Generator) -> Point:
    """The figures of the data, the prior and the energy, which no algorithm changes."""
    problem, pool = study.problem, study.reference.pool
    metrics = moments("prior", study.features, problem.prior.sample(SAMPLES, generator))
    metrics |= moments("ebm", study.features, pool)
    metrics["kl_prior"] = pool.kl(problem.prior.log_prob(pool.batch))
    if study.data is not None:
        metrics |= moments("data", study.features, study.data)
    if study.test is not None:
        metrics["ce_prior"] = cross_entropy(problem.prior.log_prob(study.test), study.test)
        metrics["ce_ebm"] = energy_cross_entropy(problem, pool.log_z, study.test)
    return metrics


def assess_policy(
    study: Study, policy: Network, generator: torch.Generator
) -> tuple[Point, list[str]]:
    problem = study.problem
    own = Pool.draw(problem.energy, policy, SAMPLES, generator)
    cover, log_policy = study.reference.joined(policy, own)
    rows = _as_keys(own.batch)
    metrics = {
        "kl": cover.kl(log_policy),
        "tvd": cover.total_variation(log_policy),
        "log_z": cover.log_z,
        "log_z_error": cover.log_z_error,
        "ess": cover.ess,
        "kl_from_prior": float((own.log_proposal - problem.prior.log_prob(own.batch)).mean()),
        "distinct": len(set(rows)) / len(rows),
    } | moments("policy", study.features, own.batch)
    if study.data is not None:
        seen = set(_as_keys(study.data))
        metrics["copied"] = sum(row in seen for row in rows) / len(rows)
    if study.test is not None:
        metrics["ce_policy"] = cross_entropy(policy.log_prob(study.test), study.test)
    # π's own samples have a perfect ESS when it has collapsed, so they cannot vouch for coverage.
    trusted = min(cover.ess, study.reference.pool.ess)
    warning = (
        f"the effective sample size is only {trusted:.0f}, too low to trust log Z, KL and the "
        "energy's moments"
    )
    return metrics, [warning] if trusted < TRUSTED_ESS else []


def _as_keys(batch: Batch) -> list[bytes]:
    tokens, lengths = batch.tokens.cpu().numpy(), batch.lengths.tolist()
    return [row[:length].tobytes() for row, length in zip(tokens, lengths, strict=True)]
