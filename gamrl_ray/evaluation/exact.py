"""Figures that need more of p than importance sampling does: a list of it, or exact samples."""

import math

import torch

from gamrl_ray.evaluation.metrics import Evaluation
from gamrl_ray.inference.enumeration import exact_pool
from gamrl_ray.inference.pool import Pool, accept, draws_at_once, resample
from gamrl_ray.inference.smc import Smc
from gamrl_ray.models.model import Model
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch

RUNS, PARTICLES = 32, 32
# The most draws that rejection may be expected to take for its `RUNS` samples.
MOST_DRAWS = 50_000


def assess_exactly(evaluation: Evaluation, policy: Model, generator: torch.Generator) -> Point:
    """Where p can be listed, its figures replace the estimates."""
    problem, metrics = evaluation.problem, Point()
    if evaluation.support is not None:
        whole = exact_pool(problem.target, evaluation.support().to(policy.device))
        whole = whole[whole.log_energy.isfinite()]
        log_policy = policy.log_prob(whole.batch)
        metrics = {"kl": max(whole.kl(log_policy), 0.0), "tvd": whole.total_variation(log_policy)}
        metrics["kl_prior"] = max(whole.kl(problem.target.prior.log_prob(whole.batch)), 0.0)
        metrics |= {"log_z": whole.log_z, "log_z_error": 0.0, "kl_error": 0.0, "exact": 1}
        rows = [resample(whole.weights, 1, generator) for _ in range(RUNS)]
        samples: Batch | None = whole.batch[torch.cat(rows)]
    elif evaluation.exact_sampler is not None:
        samples = evaluation.exact_sampler.sample(RUNS, generator)
    else:
        samples = _by_rejection(evaluation, generator)
    if samples is not None:
        bounds = Smc(problem.target, policy, PARTICLES).bounds(samples, generator)
        for name, each in zip(("log_z_lower", "log_z_upper"), bounds, strict=True):
            metrics |= {name: float(each.mean()), f"{name}_error": float(each.std()) / RUNS**0.5}
    return metrics


def _by_rejection(evaluation: Evaluation, generator: torch.Generator) -> Batch | None:
    problem = evaluation.problem
    if problem.log_bound is None:
        return None
    log_draws = math.log(RUNS) + problem.log_bound - evaluation.reference.pool.log_z
    if log_draws > math.log(MOST_DRAWS):
        return None
    parts: list[Batch] = []
    n = min(math.ceil(math.exp(log_draws) / 2) + RUNS, draws_at_once(problem.start.max_length))
    while sum(map(len, parts)) < RUNS:
        pool = Pool.draw(problem.target, problem.target.prior, n, generator)
        if pool.log_weights.max() > problem.log_bound + 1e-3:  # a user's bound that is none
            return None
        parts.append(pool.batch[accept(pool.log_weights - problem.log_bound, generator)])
    return Batch.concat(parts)[:RUNS]
