"""The figures that every run of a distribution-matching task reports."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gamrl_ray.algorithms.problem import Problem
from gamrl_ray.energy.features import Feature, measure_all
from gamrl_ray.energy.pool import LogEnergy, Pool
from gamrl_ray.energy.reference import KEEP_ALL, Reference
from gamrl_ray.models.network import Network
from gamrl_ray.models.sampler import Sampler, cross_entropy
from gamrl_ray.records import Point
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle
from gamrl_ray.tasks.misses import CLEAR_SHARE, Goals, Observed, energy_misses, policy_misses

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
    goals: Goals = Goals()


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


def divergence(
    reference: Reference, energy: LogEnergy, model: Sampler, generator: torch.Generator
) -> float:
    """KL(p‖model)."""
    cover, scores = reference.joined(model, Pool.draw(energy, model, SAMPLES, generator))
    return max(cover.kl(scores), 0.0)


def energy_cross_entropy(problem: Problem, log_z: float, batch: Batch) -> float:
    return cross_entropy(problem.energy(batch) - log_z, batch)


def assess_shared(study: Study, bundle: Bundle, generator: torch.Generator) -> None:
    """Add the figures of the data, the prior and the energy, which no algorithm changes."""
    problem, pool, metrics = study.problem, study.reference.pool, bundle.info["metrics"]
    under_p = observe(study.features, pool)
    metrics |= moments("prior", observe(study.features, problem.prior.sample(SAMPLES, generator)))
    metrics |= moments("ebm", under_p)
    metrics["kl_prior"] = divergence(study.reference, problem.energy, problem.prior, generator)
    if study.data is not None:
        metrics |= moments("data", observe(study.features, study.data))
    if study.test is not None:
        metrics["ce_prior"] = cross_entropy(problem.prior.log_prob(study.test), study.test)
        metrics["ce_ebm"] = energy_cross_entropy(problem, pool.log_z, study.test)
    misses = energy_misses(study.goals, under_p)
    bundle.info["warnings"] += [misses[x] for x in misses if x not in bundle.info["unfitted"]]


def assess_policy(
    study: Study, policy: Network, generator: torch.Generator
) -> tuple[Point, list[str]]:
    problem = study.problem
    own = Pool.draw(problem.energy, policy, SAMPLES, generator)
    cover, log_policy = study.reference.joined(policy, own)
    rows, under_policy = _as_keys(own.batch), observe(study.features, own.batch)
    itself = Reference(replace(own, log_energy=own.log_proposal), policy, KEEP_ALL)
    metrics = {
        "kl": max(cover.kl(log_policy), 0.0),
        "tvd": cover.total_variation(log_policy),
        "log_z": cover.log_z,
        "log_z_error": cover.log_z_error,
        "ess": cover.ess,
        "kl_from_prior": divergence(itself, policy.log_prob, problem.prior, generator),
        "distinct": len(set(rows)) / len(rows),
    } | moments("policy", under_policy)
    if study.data is not None:
        seen = set(_as_keys(study.data))
        metrics["copied"] = sum(row in seen for row in rows) / len(rows)
    if study.test is not None:
        metrics["ce_policy"] = cross_entropy(policy.log_prob(study.test), study.test)
    warnings = policy_misses(
        study.goals, observe(study.features, study.reference.pool), under_policy
    )
    ruled_out = float(own.log_energy.isneginf().double().mean())
    if ruled_out > CLEAR_SHARE and not study.goals.required:
        warnings.append(f"{ruled_out:.0%} of the policy's samples have P(x) = 0")
    # π's own samples have a perfect ESS when it has collapsed, so they cannot vouch for coverage.
    if (trusted := min(cover.ess, study.reference.pool.ess)) < TRUSTED_ESS:
        warnings.insert(
            0,
            f"the effective sample size is only {trusted:.0f}, too low to trust log Z, KL and the "
            "energy's moments",
        )
    return metrics, warnings


def _as_keys(batch: Batch) -> list[bytes]:
    """A digest of each sequence, so that long ones take no room."""
    return [
        hashlib.blake2b(row[:length].tobytes(), digest_size=16).digest()
        for piece in batch.pieces()
        for row, length in zip(piece.tokens.cpu().numpy(), piece.lengths.tolist(), strict=True)
    ]
