"""Distillation: maximum likelihood on exact samples of p, drawn by rejection from the prior."""

import math
from dataclasses import dataclass

import torch

from gamrl_ray.algorithms.base import Algorithm
from gamrl_ray.algorithms.problem import Problem, Traits
from gamrl_ray.algorithms.training import Training
from gamrl_ray.energy.pool import accept, still_needed
from gamrl_ray.errors import require
from gamrl_ray.options import option
from gamrl_ray.sequences.batch import DRAWN_TOKENS, Batch

LOWEST_ACCEPTANCE = 1e-5
NO_BOUND = "distill needs a known upper bound on P(x)/r(x), and this energy has none: use dpg_off"


def acceptance_rate(problem: Problem) -> float:
    assert problem.yardstick is not None and problem.log_bound is not None
    return math.exp(problem.yardstick.log_z - problem.log_bound)


def accepted_samples(training: Training, wanted: int) -> Batch:
    """About `wanted` samples of p, or what a round's cap on draws yields."""
    problem = training.problem
    require(problem.log_bound is not None, NO_BOUND)
    assert problem.log_bound is not None
    rate = acceptance_rate(problem)
    require(
        rate >= LOWEST_ACCEPTANCE,
        f"distill would accept {rate:.1g} of the prior's samples, which is too few: use dpg_off",
    )
    pool = training.sample(
        problem.prior, still_needed(0, 0, wanted / rate, training.schedule.max_draws)
    )
    log_chance = pool.log_weights - problem.log_bound
    require(log_chance.max() < 1e-3, "a sample exceeds log_bound, so it is no upper bound")
    return pool.batch[accept(log_chance, training.generator)]


def imitate(training: Training, samples: Batch) -> None:
    """One round of maximum likelihood."""
    if not len(samples):
        training.skip(training.updates_this_round())
        return
    for rows in training.minibatches(torch.ones(len(samples), device=samples.device).double()):
        training.descend(-training.policy(samples[rows]).mean())


@dataclass(frozen=True)
class Distill(Algorithm):
    aims_at_target = True

    kept_samples: int = option(20_000, "accepted samples after which no more are drawn", least=1)

    def check(self, traits: Traits) -> None:
        require(traits.bounded, NO_BOUND)

    def topped_up(self, training: Training, samples: Batch | None) -> Batch:
        wanted = min(training.schedule.target_ess, self.kept_samples)
        if samples is None:
            return accepted_samples(training, wanted)
        if len(samples) >= self.kept_samples or len(samples) * samples.width >= DRAWN_TOKENS:
            return samples
        return Batch.concat([samples, accepted_samples(training, wanted)])

    def train(self, training: Training) -> None:
        samples = None
        for _ in training.rounds():
            samples = self.topped_up(training, samples)
            imitate(training, samples)
