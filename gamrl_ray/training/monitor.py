"""Measuring a run, keeping its best policy, and reporting its curve."""

import math
import time
from collections.abc import Callable

import torch

from gamrl_ray.errors import DivergedError
from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.sampler import Sampler, cross_entropy
from gamrl_ray.results.records import Point
from gamrl_ray.seeding import stream
from gamrl_ray.storage import Json
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.state import TrainState

WATCHED_SAMPLES = 300
# Past this many nats a token, probabilities underflow in float32.
DIVERGED_CE = 100.0


class Monitor:
    def __init__(
        self,
        problem: Problem,
        report: Callable[[Point], None] = lambda _: None,
        own_samples: int = 0,
    ) -> None:
        """With `own_samples` of π at each measurement, KL is sharp enough to steer near p."""
        self.own_samples = own_samples
        # Trials are compared on the first target, even if the algorithm moves its own.
        self.first = self.problem = problem
        self.report, self._latest, self._clock = report, (-1, Point()), time.perf_counter()
        self.curve: list[Point] = []

    def extend_curve(self, point: Point) -> None:
        self.curve.append(point)
        self.report(point)

    def to_json(self) -> Json:
        return {"curve": list(self.curve), "latest": self._latest}

    def load(self, stored: Json) -> None:
        """The curve so far is reported again, so that the record has all of it."""
        self._latest = tuple(stored["latest"])
        for point in stored["curve"]:
            self.extend_curve(point)

    @property
    def retargeted(self) -> bool:
        return self.problem is not self.first

    def retarget(self, problem: Problem, state: TrainState) -> None:
        self.problem, self._latest, state.progress.best = problem, (-1, {}), None
        self._keep_if_best(state)

    @torch.no_grad()
    def measure(self, model: Sampler) -> Point:
        sample, data, point = self.problem.validation_sample, self.problem.validation, {}
        if sample is not None:
            scores = model.log_prob(sample.batch)
            point = {"kl": sample.kl(scores), "ce_target": sample.cross_entropy(scores)}
            point |= self.problem.judge(scores) if self.problem.judge else {}
            if self.own_samples:
                generator = stream(0, "measuring", sample.batch.device)
                own = Pool.draw(self.problem.target, model, self.own_samples, generator)
                point["kl"] = sample.bridged_kl(scores, own)
        if self.retargeted and (first := self.first.validation_sample) is not None:
            point["ce_target"] = first.cross_entropy(model.log_prob(first.batch))
        if data is not None:
            if sample is None or data is not sample.batch:
                scores = model.log_prob(data)
            point["ce_validation"] = cross_entropy(scores, data)
        return point

    def latest(self, state: TrainState) -> Point:
        """The measurements of the averaged policy, taken once for each number of updates."""
        if self._latest[0] != state.progress.updates:
            state.optimiser.check_finite()
            self._latest = state.progress.updates, self.measure(state.average)
            state.progress.energy_evaluations += self.own_samples
            if not self._latest[1].get("ce_target", 0) < DIVERGED_CE:
                raise DivergedError(f"CE(p, π) is past {DIVERGED_CE:g} nats a token")
        return self._latest[1]

    def is_within(self, kl: float, state: TrainState) -> bool:
        """False without `own_samples`, since KL is then too noisy to stop by."""
        return bool(self.own_samples) and self.latest(state).get("kl", math.inf) < kl

    def _keep_if_best(self, state: TrainState) -> None:
        progress, point = state.progress, self.latest(state)
        name = "distance" if "distance" in point else "kl"
        if name in point and (progress.best is None or point[name] < progress.best[name]):
            state.best = state.best or state.average.copy()
            state.best.load_state_dict(state.average.state_dict())
            progress.best, progress.best_step = point, progress.step

    def return_to_best(self, state: TrainState) -> Point:
        """Of the policies measured so far, the first included, go back to the closest to p."""
        self._keep_if_best(state)
        if state.best is None or state.progress.best is None:
            return self.summary(state)
        state.average.load_state_dict(state.best.state_dict())
        self._latest = state.progress.updates, state.progress.best
        return self.summary(state) | {"best_step": state.progress.best_step}

    def summary(self, state: TrainState) -> Point:
        """The measurements and costs so far. Once the target has moved, KL's name says so."""
        point, progress = dict(self.latest(state)), state.progress
        point.pop("distance", None)
        if "kl" in point:  # Its estimate of log Z can take it just below 0.
            point["kl_own_target" if self.retargeted else "kl"] = max(point.pop("kl"), 0.0)
        counts = "updates", "skipped", "swaps", "energy_evaluations"
        return (
            point | {x: getattr(progress, x) for x in counts} | {"train_seconds": progress.seconds}
        )

    def tick(self, state: TrainState) -> float:
        """The seconds of training so far."""
        self._clock, before = time.perf_counter(), self._clock
        state.progress.seconds += self._clock - before
        return state.progress.seconds

    def publish(self, state: TrainState, observed: Point) -> None:
        """`observed` has the means of what the loss has noted since the last call."""
        self._keep_if_best(state)
        progress, point = state.progress, {"step": state.progress.step} | observed
        if self.problem.watched:
            batch = state.average.sample(WATCHED_SAMPLES, state.curve_generator)
            point |= {k: float(f(batch).double().mean()) for k, f in self.problem.watched.items()}
        if progress.annealing and progress.beta is not None:
            point["beta"] = progress.beta
        self.tick(state)
        self.extend_curve(
            point | self.summary(state) | {"ess": progress.ess, "lr": state.optimiser.lr}
        )
