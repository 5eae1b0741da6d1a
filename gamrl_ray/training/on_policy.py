"""The sources that sample π itself, afresh for each update."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch

from gamrl_ray.models.policy import Policy
from gamrl_ray.sequences.batch import Context
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.loop import Training
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.problem import Problem


@dataclass(frozen=True)
class OnPolicy(Algorithm):
    def minibatches(self, training: Training) -> Iterator[Minibatch]:
        for _ in range(training.updates_this_round()):
            pool = training.sample(training.policy, training.schedule.batch_size)
            self.check_positive(pool.log_energy.isfinite().all())
            if pool.ess:
                log_target, own = pool.log_energy - pool.log_z, pool.log_proposal
                yield Minibatch(pool.batch, log_target, own, own, pool.log_energy)
            else:
                training.skip(1)


@dataclass(frozen=True)
class Conditional(Algorithm):
    """Several samples for each of a few contexts, with their rewards."""

    needs_energy: ClassVar[bool] = False

    def minibatches(self, training: Training) -> Iterator[Minibatch]:
        problem = training.problem
        assert problem.contexts is not None
        for _ in range(training.updates_this_round()):
            training.decay_linearly()
            context = problem.contexts(training.state.context_generator)
            yield self.roll_out(problem, training.policy, context, training.generator)

    def roll_out(
        self, problem: Problem, policy: Policy, context: Context, generator: torch.Generator
    ) -> Minibatch:
        assert problem.reward is not None
        batch = policy.generate(context, generator)
        if not self.needs_energy:
            return Minibatch(batch, reward=problem.reward(batch))
        return Minibatch(batch, log_energy=problem.energy(batch), reward=problem.reward(batch))
