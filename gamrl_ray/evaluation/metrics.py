"""The figures that every run of a distribution-matching task reports."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gamrl_ray.evaluation.misses import CLEAR_SHARE, Goals, Observed, energy_misses, policy_misses
from gamrl_ray.features.specs import Feature, measure_all
from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.inference.reference import KEEP_ALL, Reference
from gamrl_ray.models.policy import Policy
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
    reference: Reference
    features: dict[str, Feature] = field(default_factory=dict)
    data: Batch | None = None
    test: Batch | None = None
    goals: Goals = Goals()
    # Lists every sequence that p may give, if they are few.
    support: Callable[[], Batch] | None = None
    # p itself, where it can be sampled directly.
    target: Sampler | None = None
    # Of a model, for each figure. A frugal evaluation takes no others.
    samples: int = SAMPLES
    is_frugal: bool = False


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
    reference: Reference,
    energy: LogEnergy,
    model: Sampler,
    generator: torch.Generator,
    n: int = SAMPLES,
) -> float:
    """KL(p‖model)."""
    cover, scores = reference.joined(model, Pool.draw(energy, model, n, generator))
    return max(cover.kl(scores), 0.0)


def energy_cross_entropy(problem: Problem, log_z: float, batch: Batch) -> float:
    return cross_entropy(problem.energy(batch) - log_z, batch)


def assess_shared(evaluation: Evaluation, generator: torch.Generator) -> Point:
    """The figures of the data, the prior and the energy, which no algorithm changes."""
    problem, pool = evaluation.problem, evaluation.reference.pool
    metrics = moments(
        "prior", observe(evaluation.features, problem.prior.sample(evaluation.samples, generator))
    )
    metrics |= moments("ebm", observe(evaluation.features, pool))
    metrics["kl_prior"] = divergence(
        evaluation.reference, problem.energy, problem.prior, generator, evaluation.samples
    )
    if evaluation.data is not None:
        metrics |= moments("data", observe(evaluation.features, evaluation.data))
    if evaluation.test is not None:
        metrics["ce_prior"] = cross_entropy(
            problem.prior.log_prob(evaluation.test), evaluation.test
        )
        metrics["ce_ebm"] = energy_cross_entropy(problem, pool.log_z, evaluation.test)
    return metrics


def assess_policy(
    evaluation: Evaluation, policy: Policy, generator: torch.Generator
) -> tuple[Point, list[str]]:
    problem = evaluation.problem
    own = Pool.draw(problem.energy, policy, evaluation.samples, generator)
    cover, log_policy = evaluation.reference.joined(policy, own)
    rows, under_policy = _as_keys(own.batch), observe(evaluation.features, own.batch)
    itself = Reference(replace(own, log_energy=own.log_proposal), policy, KEEP_ALL)
    metrics = {
        "kl": max(cover.kl(log_policy), 0.0),
        "kl_error": cover.kl_error(log_policy),
        "tvd": cover.total_variation(log_policy),
        "log_z": cover.log_z,
        "log_z_error": cover.log_z_error,
        "ess": cover.ess,
        "kl_from_prior": divergence(itself, policy.log_prob, problem.prior, generator),
        "distinct": len(set(rows)) / len(rows),
    } | moments("policy", under_policy)
    if evaluation.data is not None:
        seen = set(_as_keys(evaluation.data))
        metrics["copied"] = sum(row in seen for row in rows) / len(rows)
    if evaluation.test is not None:
        metrics["ce_policy"] = cross_entropy(policy.log_prob(evaluation.test), evaluation.test)
    under_p = observe(evaluation.features, evaluation.reference.pool)
    warnings = energy_misses(evaluation.goals, under_p)
    warnings += policy_misses(evaluation.goals, under_p, under_policy)
    ruled_out = float(own.log_energy.isneginf().double().mean())
    if ruled_out > CLEAR_SHARE and not evaluation.goals.required:
        warnings.append(f"{ruled_out:.0%} of the policy's samples have P(x) = 0")
    # π's own samples have a perfect ESS when it has collapsed, so they cannot vouch for coverage.
    return metrics, thin_evidence(min(cover.ess, evaluation.reference.pool.ess)) + warnings


def thin_evidence(ess: float) -> list[str]:
    doubted = "too low to trust log Z, KL and the energy's moments"
    return [f"the effective sample size is only {ess:.0f}, {doubted}"] if ess < TRUSTED_ESS else []


def _as_keys(batch: Batch) -> list[bytes]:
    """A digest of each sequence, so that long ones take no room."""
    return [
        hashlib.blake2b(row[:length].tobytes(), digest_size=16).digest()
        for piece in batch.pieces()
        for row, length in zip(piece.tokens.cpu().numpy(), piece.lengths.tolist(), strict=True)
    ]
