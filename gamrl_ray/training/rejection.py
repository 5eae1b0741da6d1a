"""The source of exact samples of p, drawn by rejection from the prior."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gamrl_ray.errors import require
from gamrl_ray.inference.pool import accept, still_needed
from gamrl_ray.options import option
from gamrl_ray.sequences.batch import DRAWN_TOKENS, Batch
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.training import Training

LOWEST_ACCEPTANCE = 1e-5
NO_BOUND = "distill needs a known upper bound on P(x)/r(x), and this energy has none: use dpg_off"


def acceptance_rate(problem: Problem) -> float:
    require(problem.log_bound is not None, NO_BOUND)
    assert problem.validation_sample is not None and problem.log_bound is not None
    return math.exp(problem.validation_sample.log_z - problem.log_bound)


@dataclass(frozen=True)
class Rejection(Algorithm):
    aims_at_target = True

    kept_samples: int = option(20_000, "accepted samples after which no more are drawn", least=1)

    def check(self, traits: Traits) -> None:
        require(traits.bounded, NO_BOUND)

    def weigh(self, training: Training, drawn: Batch) -> Iterable[Minibatch]:
        """Exact samples of p all weigh the same."""
        if not len(drawn):
            training.skip(training.updates_this_round())
            return ()
        even = torch.ones(len(drawn), device=drawn.device).double()
        return (Minibatch(drawn[rows]) for rows in training.minibatches(even))

    def has_enough(self, samples: Batch) -> bool:
        return len(samples) >= self.kept_samples or len(samples) * samples.width >= DRAWN_TOKENS

    def sample(self, training: Training) -> Batch:
        """The samples so far, with a round's worth more, or what its cap on draws yields."""
        state, problem, schedule = training.state, training.problem, training.schedule
        if state.accepted is not None and self.has_enough(state.accepted):
            return state.accepted
        rate = acceptance_rate(problem)
        require(
            rate >= LOWEST_ACCEPTANCE,
            f"distill would accept {rate:.1g} of the prior's samples, too few: use dpg_off",
        )
        wanted = min(schedule.target_ess, self.kept_samples)
        pool = training.sample(
            problem.target.prior, still_needed(0, 0, wanted / rate, schedule.max_draws)
        )
        log_chance = pool.log_weights - (problem.log_bound or 0.0)
        require(log_chance.max() < 1e-3, "a sample exceeds log_bound, so it is no upper bound")
        fresh = pool.batch[accept(log_chance, training.generator)]
        state.accepted = fresh if state.accepted is None else Batch.concat([state.accepted, fresh])
        return state.accepted
