"""The sources that sample π itself, afresh for each update."""

import random
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.model import Model
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.training import Training


@dataclass(frozen=True)
class OnPolicy(Algorithm):
    def draws_a_round(self, training: Training) -> int:
        return training.updates_this_round()

    def sample(self, training: Training) -> Pool:
        return training.sample(training.policy, training.schedule.batch_size)

    def weigh(self, training: Training, drawn: Pool) -> list[Minibatch]:
        self.check_positive(drawn.log_energy.isfinite().all())
        if not drawn.ess:
            training.skip(1)
            return []
        log_target, own = drawn.log_energy - drawn.log_z, drawn.log_proposal
        return [Minibatch(drawn.batch, log_target, own, own, drawn.log_energy)]


@dataclass(frozen=True)
class Conditional(Algorithm):
    """Several samples for each of a few contexts, with their rewards."""

    needs_energy: ClassVar[bool] = False

    def draws_a_round(self, training: Training) -> int:
        return training.updates_this_round()

    def sample(self, training: Training) -> Minibatch:
        training.decay_linearly()
        choosing = training.state.context_generator
        return self.roll_out(training.problem, training.policy, choosing, training.generator)

    def roll_out(
        self, problem: Problem, policy: Model, choosing: random.Random, generator: torch.Generator
    ) -> Minibatch:
        """`choosing` picks the contexts."""
        assert problem.rewards is not None
        batch, _ = policy.generate(problem.rewards.draw_contexts(choosing), generator)
        samples = Minibatch(batch, reward=problem.rewards.of(batch))
        return replace(samples, log_energy=problem.target(batch)) if self.needs_energy else samples
