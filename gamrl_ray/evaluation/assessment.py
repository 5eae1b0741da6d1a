"""Judging a trained policy, one context at a time since each has its own Z."""

import hashlib
import math
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from gamrl_ray.energy.target import Target
from gamrl_ray.evaluation.metrics import (
    TRUSTED_ESS,
    Evaluation,
    divergence,
    moments_with_errors,
    observe,
)
from gamrl_ray.evaluation.misses import (
    CLEAR_SHARE,
    Observed,
    energy_misses,
    misses_over_contexts,
    policy_misses,
)
from gamrl_ray.evaluation.rewards import reward_figures
from gamrl_ray.features.feature import zero_to_one
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import KEEP_ALL, Reference
from gamrl_ray.models.model import Model
from gamrl_ray.models.sampler import cross_entropy
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch

FEWEST_SAMPLES_A_CONTEXT = 16


@dataclass(frozen=True)
class InContext:
    """What was found under one context."""

    text: str
    metrics: Point
    # The policy's samples.
    own: Pool
    # Those and the reference sample as one weighted sample of p, and log π of each.
    cover: Pool
    log_policy: Tensor
    # A collapsed policy's own samples have a perfect ESS, so this is at most the reference's.
    trusted_ess: float


@dataclass(frozen=True)
class Assessment:
    metrics: Point
    warnings: list[str]
    contexts: list[InContext]
    # The same, on contexts that training never saw.
    unseen: "Assessment | None" = None

    @property
    def own(self) -> Batch:
        return Batch.concat([each.own.batch for each in self.contexts])

    @property
    def cover(self) -> Pool:
        """In which each context has the same mass."""
        pools = [each.cover for each in self.contexts]
        return Pool.concat([replace(x, log_energy=x.log_energy - x.log_z) for x in pools])


def assess_policy(evaluation: Evaluation, policy: Model, generator: torch.Generator) -> Assessment:
    n = max(evaluation.samples // len(evaluation.references), FEWEST_SAMPLES_A_CONTEXT)
    target, references = (
        replace(evaluation.problem.target, log_z_by_context=None),
        evaluation.references,
    )
    if given := [x.pool.batch.context.first(1) for x in references if x.pool.batch.context]:
        drawn = Pool.draw_each(target, policy, given, n, generator)
    else:
        drawn = [Pool.draw(target, policy, n, generator)]
    pairs = zip(references, drawn, strict=True)
    contexts = [_in_context(evaluation, target, policy, *pair, generator) for pair in pairs]
    metrics = mean_over_contexts([each.metrics for each in contexts], evaluation.population)
    metrics["ess"] *= len(contexts)
    if evaluation.population > 1:
        metrics |= {"prompts": evaluation.population, "prompts_assessed": len(contexts)}
        metrics["kl_worst"] = max(each.metrics["kl"] for each in contexts)
    unseen = assess_policy(evaluation.unseen, policy, generator) if evaluation.unseen else None
    if unseen:
        for name, value in unseen.metrics.items():
            metrics[_suffixed(name, "unseen")] = value
    rows = [key for each in contexts for key in _as_keys(each.own.batch)]
    metrics["distinct"] = len(set(rows)) / len(rows)
    if evaluation.data is not None:
        seen = set(_as_keys(evaluation.data))
        metrics["copied"] = sum(row in seen for row in rows) / len(rows)
    if evaluation.test is not None:
        metrics["ce_policy"] = cross_entropy(policy.log_prob(evaluation.test), evaluation.test)
    return Assessment(metrics, _warnings(evaluation, contexts, metrics), contexts, unseen)


def _in_context(
    evaluation: Evaluation,
    target: Target,
    policy: Model,
    reference: Reference,
    own: Pool,
    generator: torch.Generator,
) -> InContext:
    cover, log_policy = reference.joined(policy, own)
    metrics = {
        "kl": max(cover.kl(log_policy), 0.0),
        "kl_error": cover.kl_error(log_policy),
        "tvd": cover.total_variation(log_policy),
        "log_z": cover.log_z,
        "log_z_error": cover.log_z_error,
        "ess": cover.ess,
    } | moments_with_errors("policy", observe(evaluation.features, own.batch))
    if policy.has_cheap_steps:
        itself = Reference(replace(own, log_energy=own.log_proposal), policy, KEEP_ALL)
        metrics["kl_from_prior"] = divergence(itself, policy.log_prob, target.prior, generator)
    else:  # samples of the prior are too costly, so these figures make do with those at hand
        pool, gaps = (
            reference.pool,
            Observed.of(own.log_proposal - target.prior.log_prob(own.batch)),
        )
        metrics["kl_prior"] = max(pool.kl(target.prior.log_prob(pool.batch)), 0.0)
        metrics |= {"kl_from_prior": max(gaps.mean, 0.0), "kl_from_prior_error": gaps.error}
        metrics |= moments_with_errors("ebm", observe(evaluation.features, cover))
        # These hold under p by its definition, however few samples show it.
        flags = (x.name for x in target.terms if x.weight is None and x.feature.span is zero_to_one)
        metrics |= {f"moment_ebm_error:{name}": 0.0 for name in flags}
    if target.reward:
        is_plain = type(reference.proposal) is type(target.prior) and not target.requirements
        metrics |= reward_figures(target, own, cover, reference.pool if is_plain else None)
    text, trusted_ess = own.batch[:1].context_texts()[0], min(cover.ess, reference.pool.ess)
    return InContext(text, metrics, own, cover, log_policy, trusted_ess)


def _suffixed(metric: str, suffix: str) -> str:
    """A feature's spec stays last, as in moment_policy_error:ends:a."""
    figure, colon, spec = metric.partition(":")
    return f"{figure}_{suffix}{colon}{spec}"


def mean_over_contexts(figures: list[Point], population: int) -> Point:
    """With errors for a random choice of contexts, each of which has a sampling error too."""
    count, means = len(figures), {name: fmean(x[name] for x in figures) for name in figures[0]}
    for name in means if count > 1 else ():
        if (error := _suffixed(name, "error")) in means:
            within = fmean(each[error] ** 2 for each in figures)
            between, share = (
                float(np.var([each[name] for each in figures], ddof=1)),
                count / population,
            )
            means[error] = math.sqrt(((1 - share) * between + share * within) / count)
    return means


def _warnings(evaluation: Evaluation, contexts: list[InContext], metrics: Point) -> list[str]:
    goals, features, warnings = evaluation.goals, evaluation.features, []
    if (ess := sum(each.trusted_ess for each in contexts)) < TRUSTED_ESS:
        doubted = "too low to trust log Z, KL and the energy's moments"
        warnings.append(f"the effective sample size is only {ess:.0f}, {doubted}")
    if len(contexts) > 1:
        warnings += misses_over_contexts(goals, metrics)
        features, goals = {x: features[x] for x in goals.required}, replace(goals, targets={})
    own = Pool.concat([each.own for each in contexts])
    under_p = observe(features, evaluation.reference.pool)
    warnings += energy_misses(goals, under_p)
    warnings += policy_misses(goals, under_p, observe(features, own.batch))
    ruled_out = float(own.log_energy.isneginf().double().mean())
    if ruled_out > CLEAR_SHARE and not goals.required:
        warnings.append(f"{ruled_out:.0%} of the policy's samples have P(x) = 0")
    return warnings


def _as_keys(batch: Batch) -> list[bytes]:
    """A digest of each sequence, so that long ones take no room."""
    return [
        hashlib.blake2b(row[:length].tobytes(), digest_size=16).digest()
        for piece in batch.pieces()
        for row, length in zip(piece.tokens.cpu().numpy(), piece.lengths.tolist(), strict=True)
    ]
