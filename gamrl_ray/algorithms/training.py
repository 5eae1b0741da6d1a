"""The loop that every sequence algorithm shares: rounds, measurements and the stopping rule."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gamrl_ray.algorithms.annealing import RARE_ESS, Annealing
from gamrl_ray.algorithms.problem import Problem, Schedule
from gamrl_ray.energy.pool import Pool, draw_until, resample
from gamrl_ray.errors import DivergedError
from gamrl_ray.models.descent import Descent
from gamrl_ray.models.network import Network
from gamrl_ray.models.sampler import Sampler, cross_entropy
from gamrl_ray.records import Point
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import DRAWN_TOKENS

CLIP = 5.0
WATCHED_SAMPLES = 300
# Past this many nats a token, probabilities underflow in float32.
DIVERGED_CE = 100.0


@dataclass(frozen=True)
class _Checkpoint:
    step: int
    measured: Point
    weights: list[Tensor]


class Training:
    """One run. An algorithm iterates over `rounds()`, and calls `descend` or `skip` in each."""

    def __init__(
        self,
        problem: Problem,
        schedule: Schedule,
        lr: float,
        seed: int,
        report: Callable[[Point], None] = lambda point: None,
    ) -> None:
        most_draws = min(schedule.max_draws, DRAWN_TOKENS // problem.start.max_length)
        self.problem, self.schedule = problem, replace(schedule, max_draws=most_draws)
        self.seed, self.report = seed, report
        self.policy = problem.start.copy().make_trainable()
        # A moving average of the policy's weights is less noisy than the weights themselves. It
        # is what gets measured, swapped in and returned.
        self.average = problem.start.copy()
        self._average_weights = [each.data for each in self.average.parameters()]
        self._policy_weights = [each.data for each in self.policy.parameters()]
        self.descent, self._first_lr = Descent(self.policy.parameters(), lr, CLIP), lr
        self.generator = stream(seed, "training", self.policy.device)
        self._watching = stream(seed, "curves", self.policy.device)
        self.updates = self.skipped = self.swaps = self._evaluations = 0
        self.ess, self.seconds, self.annealing = 0.0, 0.0, False
        # Trials are compared on the first target, even if the algorithm moves its own.
        self._first_yardstick = problem.yardstick
        self._best: _Checkpoint | None = None
        # The step whose policy is returned, once `return_to_best` has chosen one.
        self.kept_step: int | None = None
        self.reached_cap = False
        # Rounds since KL last fell, or since the learning rate did.
        self.stalled = 0
        self._annealer: Annealing | None = None
        self._measured: Point | None = None
        self._started = time.perf_counter()

    @property
    def energy_evaluations(self) -> int:
        return self._evaluations + (self._annealer.evaluations if self._annealer else 0)

    @property
    def retargeted(self) -> bool:
        return self.problem.yardstick is not self._first_yardstick

    @property
    def rare(self) -> bool:
        """Whether the prior hardly ever meets the target, so that annealing was needed."""
        return self._annealer is not None

    def rounds(self) -> Iterator[None]:
        """Go on until KL(p‖π) stops falling, or the updates reach their cap."""
        schedule, best, decays = self.schedule, math.inf, 0
        if not self.updates + self.skipped:
            self.publish()
        while self.updates + self.skipped < schedule.max_updates:
            if schedule.linear_decay:
                self.descent.lr = self._first_lr * (1 - self.updates / schedule.max_updates)
            yield
            self.publish()
            if schedule.linear_decay or self.annealing or self.problem.yardstick is None:
                continue
            kl = self.measure()["kl"]
            # Far from p or on a rare target, noise hides slow progress, so wait longer for it.
            patience = schedule.patience * (3 if kl > 0.5 or self.rare else 1)
            self.stalled += 1
            if kl < best - schedule.tolerance:
                best, self.stalled = kl, 0
            if self.stalled >= patience:
                if decays == schedule.decays:
                    return
                self.stalled, decays = 0, decays + 1
                self.descent.lr /= 3
        self.reached_cap = True

    def return_to_best(self) -> None:
        """Of the policies measured so far, the first included, go back to the closest to p."""
        self._keep_if_best()
        if self._best is not None:
            torch._foreach_copy_(self._average_weights, self._best.weights)
            self.kept_step, self._measured = self._best.step, self._best.measured

    def _keep_if_best(self) -> None:
        measured = self.measure()
        if "kl" in measured and (self._best is None or measured["kl"] < self._best.measured["kl"]):
            weights = [each.clone() for each in self._average_weights]
            self._best = _Checkpoint(self.updates + self.skipped, measured, weights)

    def sample(self, proposal: Sampler, n: int) -> Pool:
        return self._noted(Pool.draw(self.problem.energy, proposal, n, self.generator))

    def draw(self, proposal: Sampler) -> Pool:
        """A round's samples, as many as the target ESS takes."""
        schedule, problem, first = self.schedule, self.problem, not self._evaluations
        if self.annealing:
            pool = self.sample(proposal, schedule.max_draws // 2)
        else:
            sizes = schedule.target_ess, schedule.max_draws
            log_z = -math.inf if problem.yardstick is None else problem.yardstick.log_z
            pool = self._noted(draw_until(problem.energy, proposal, *sizes, self.generator, log_z))
        if first and problem.path is not None and pool.ess < min(RARE_ESS, schedule.target_ess):
            self._annealer, self.annealing = Annealing(problem.path), True
        if self.annealing and self._annealer is not None:
            eased = self._annealer.ease(pool)
            self.annealing = eased is not None
            pool = pool if eased is None else eased
            self.ess = pool.ess
        return pool

    def minibatches(self, weights: Tensor) -> tuple[Tensor, ...]:
        """A round's batches of rows, resampled by weight."""
        size = self.schedule.batch_size
        return resample(weights, size * self.updates_this_round(), self.generator).split(size)

    def updates_this_round(self) -> int:
        left = self.schedule.max_updates - self.updates - self.skipped
        return min(self.schedule.round_updates, left)

    def descend(self, loss: Tensor) -> None:
        self.descent.step(loss)
        rate = max(1 / self.schedule.averaged_updates, 10 / (self.updates + 10))
        torch._foreach_lerp_(self._average_weights, self._policy_weights, rate)
        self.updates, self._measured = self.updates + 1, None

    def skip(self, batches: int) -> None:
        """Count batches that had no weight."""
        self.skipped += batches

    def adopt(self, network: Network, updates: int) -> None:
        """Take the weights of a network that was trained elsewhere."""
        self.average.load_state_dict(network.state_dict())
        self.updates, self._measured = self.updates + updates, None

    def retarget(self, problem: Problem) -> None:
        self.problem, self._measured, self._best = problem, None, None
        self._keep_if_best()

    def measure(self) -> Point:
        if self._measured is None:
            self.descent.check_finite()
            self._measured = self.measure_other(self.average)
            if not self._measured.get("ce_target", 0) < DIVERGED_CE:
                raise DivergedError(f"CE(p, π) is past {DIVERGED_CE:g} nats a token")
        return self._measured

    @torch.no_grad()
    def measure_other(self, model: Sampler) -> Point:
        yardstick, validation, point = self.problem.yardstick, self.problem.validation, {}
        if yardstick is not None:
            scores = model.log_prob(yardstick.batch)
            point = {"kl": yardstick.kl(scores), "ce_target": yardstick.cross_entropy(scores)}
        if self.retargeted and (first := self._first_yardstick) is not None:
            point["ce_target"] = first.cross_entropy(model.log_prob(first.batch))
        if validation is not None:
            if yardstick is None or validation is not yardstick.batch:
                scores = model.log_prob(validation)
            point["ce_validation"] = cross_entropy(scores, validation)
        return point

    def state(self) -> Point:
        """The measurements and costs so far. Once the target has moved, KL's name says so."""
        point = dict(self.measure())
        if "kl" in point:  # Its estimate of log Z can take it just below 0.
            point["kl_own_target" if self.retargeted else "kl"] = max(point.pop("kl"), 0.0)
        if self.kept_step is not None:
            point["best_step"] = self.kept_step
        return point | {
            "updates": self.updates,
            "skipped": self.skipped,
            "swaps": self.swaps,
            "energy_evaluations": self.energy_evaluations,
            "train_seconds": self.seconds,
        }

    def _noted(self, pool: Pool) -> Pool:
        self._evaluations, self.ess = self._evaluations + pool.draws, pool.ess
        return pool

    def publish(self) -> None:
        self._keep_if_best()  # on the clock, since the swap and the stopping rule need it
        point: Point = {"step": self.updates + self.skipped}
        if self.problem.watched:
            batch = self.average.sample(WATCHED_SAMPLES, self._watching)
            point |= {k: float(f(batch).double().mean()) for k, f in self.problem.watched.items()}
        if self.annealing and self._annealer is not None:
            point["beta"] = self._annealer.beta
        self.seconds = time.perf_counter() - self._started
        self.report(point | self.state() | {"ess": self.ess, "lr": self.descent.lr})
