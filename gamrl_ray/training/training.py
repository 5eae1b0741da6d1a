"""A run under way: its state, its learning rate and its stopping rule."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from gamrl_ray.checkpoints import begin_loop
from gamrl_ray.inference.pool import Pool, resample
from gamrl_ray.models.optimiser import Optimiser
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.results.records import Point
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import DRAWN_TOKENS
from gamrl_ray.storage import Bundle
from gamrl_ray.training.monitor import Monitor
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.state import TrainState

CLIP = 5.0


class Training:
    """One run. Between two rounds, all that it has changed is in `state`."""

    def __init__(
        self,
        problem: Problem,
        schedule: Schedule,
        lr: float,
        seed: int,
        monitor: Monitor | None = None,
    ) -> None:
        self.problem, self.lr, self.seed, start = problem, lr, seed, problem.start
        self.monitor = monitor or Monitor(problem)
        most_draws = min(schedule.max_draws, DRAWN_TOKENS // start.max_length)
        self.schedule = replace(schedule, max_draws=most_draws)
        self.policy, self.average = start.copy().make_trainable(), start.copy()
        self.generator = stream(seed, "training", start.device)
        optimiser = Optimiser(self.policy.trainable_parameters(), lr, CLIP, schedule.adam_memory)
        generators = stream(seed, "curves", start.device), random.Random(f"training {seed}")
        self.state = TrainState(self.policy, self.average, optimiser, self.generator, *generators)
        self.state.progress.energy_evaluations = problem.energy_evaluations
        self._weights = [
            [each.data for each in model.trainable_parameters()]
            for model in (self.average, self.policy)
        ]
        # What the loss has noted since the last report.
        self.observed: list[Point] = []
        # Called when the state is whole, so that it can be saved.
        self.between_rounds: Callable[[TrainState], None] = lambda state: None

    def carry_on(self) -> None:
        """From the job's checkpoint if it has one, and offer it the state between rounds."""
        loop = begin_loop(self.state.optimiser.parameters)
        if (stored := loop.stored) is not None:
            self.state.load(stored)
            self.monitor.load(stored.info["monitor"])

        def offer(state: TrainState) -> None:
            if state.progress.step:
                loop.offer(self._to_bundle)

        self.between_rounds = offer

    def _to_bundle(self) -> Bundle:
        bundle = self.state.to_bundle()
        bundle.info["monitor"] = self.monitor.to_json()
        return bundle

    def begin_round(self) -> bool:
        """False once the stopping rule or a cap has ended the run."""
        progress, schedule = self.state.progress, self.schedule
        if not progress.step:
            self._measure_the_start()
        if progress.converged or schedule.spent(progress.step, progress.energy_evaluations) >= 1:
            return False
        self.between_rounds(self.state)
        self.decay_linearly()
        progress.rounds += 1
        return True

    def evaluate(self) -> Point:
        return self.monitor.latest(self.state)

    def end_round(self) -> None:
        """Report the round, and set the next one's learning rate."""
        state, progress, schedule = self.state, self.state.progress, self.schedule
        self.publish()
        progress.converged = self.monitor.is_within(schedule.enough_kl, state)
        if state.stalls.is_warming:
            self._warm_up()
        if not (progress.converged or schedule.linear_decay or progress.annealing):
            self._decay_if_stalled()

    def _measure_the_start(self) -> None:
        state, schedule = self.state, self.schedule
        if schedule.warm_up_until_kl is not None:
            state.stalls.is_warming, state.stalls.decays = True, schedule.decays
            state.optimiser.lr = self.lr / 3**schedule.decays
            # The first updates can raise KL. Only falling below the start's counts as progress.
            state.stalls.best_kl = self.evaluate().get("kl", math.inf)
        self.publish()
        state.progress.converged = self.monitor.is_within(schedule.enough_kl, state)

    def _warm_up(self) -> None:
        stalls, kl = self.state.stalls, self.monitor.latest(self.state).get("kl", math.inf)
        stalls.is_warming = bool(stalls.decays) and kl > (self.schedule.warm_up_until_kl or 0)
        if stalls.is_warming:
            stalls.rounds, stalls.decays = 0, stalls.decays - 1
            self.state.optimiser.lr *= 3

    def _decay_if_stalled(self) -> None:
        state, progress, schedule = self.state, self.state.progress, self.schedule
        kl = self.monitor.latest(state).get("kl")
        if kl is not None and schedule.has_stalled(state.stalls, kl, progress.beta is not None):
            progress.converged = state.stalls.decays == schedule.decays
            if not progress.converged:
                state.stalls.rounds, state.stalls.decays = 0, state.stalls.decays + 1
                state.optimiser.lr /= 3

    def decay_linearly(self) -> None:
        if self.schedule.linear_decay:
            progress = self.state.progress
            factor = self.schedule.linear_factor(progress.updates, progress.energy_evaluations)
            self.state.optimiser.lr = self.lr * factor

    def updates_this_round(self) -> int:
        left = self.schedule.max_updates - self.state.progress.step
        return min(self.schedule.round_updates, left)

    def sample(self, proposal: Sampler, n: int) -> Pool:
        return self.counted(Pool.draw(self.problem.target, proposal, n, self.generator))

    def counted(self, pool: Pool) -> Pool:
        """Adds a pool's draws to the run's cost."""
        self.state.progress.energy_evaluations += pool.draws
        self.state.progress.ess = pool.ess
        return pool

    def minibatches(self, weights: Tensor) -> tuple[Tensor, ...]:
        """A round's batches of rows, resampled by weight."""
        size = self.schedule.batch_size
        return resample(weights, size * self.updates_this_round(), self.generator).split(size)

    def descend(self, loss: Tensor) -> None:
        self.state.optimiser.step(loss)
        rate = max(1 / self.schedule.averaged_updates, 10 / (self.state.progress.updates + 10))
        torch._foreach_lerp_(self._weights[0], self._weights[1], rate)
        self.state.progress.updates += 1

    def skip(self, batches: int) -> None:
        """Count batches that had no weight."""
        self.state.progress.skipped += batches

    def publish(self) -> None:
        noted, self.observed = self.observed, []
        names = noted[0] if noted else ()
        self.monitor.publish(self.state, {x: fmean(each[x] for each in noted) for x in names})
