"""A task that does no work, so that only the sweep is measured."""

import math
import os
import random
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from gamrl_ray.options import Tunable
from gamrl_ray.results.layout import Layout, Panel, Quantity
from gamrl_ray.results.records import Replicate
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Outcome, Report, Task
from gamrl_ray.tasks.motif.presets import PUBLISHED_SIZES

POINTS, LONGEST_START = 20, 900


def loss_at(lr: float) -> float:
    return 1 + math.log(lr / 0.007) ** 2


@dataclass(frozen=True)
class IdleTask(Task):
    """Has the motif study's grid, and reports a curve."""

    name = "idle"
    ALGORITHMS = dict.fromkeys(["first", "second"], Tunable())
    uses_gpu = False

    # Given a folder to sign in at, runs wait for this many workers and then sleep.
    register: Path | None = None
    workers: int = 0

    def identity(self) -> Json:
        return {}

    def default_sizes(self) -> tuple[int, ...]:
        return PUBLISHED_SIZES

    def default_algorithms(self) -> tuple[str, ...]:
        return tuple(self.ALGORITHMS)

    def layout(self) -> Layout:
        loss, panel = Quantity("loss", "loss"), Panel("loss", "Loss", "loss", {})
        return Layout(loss, True, "size", [], [panel], [loss], "first", [])

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        return Bundle()

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Tunable,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        started, loss = time.time(), loss_at(algorithm.lr)
        if self.register:
            (self.register / str(os.getpid())).touch()
            while len(list(self.register.iterdir())) < self.workers:
                if time.time() > started + LONGEST_START:
                    raise TimeoutError(f"the sweep never ran {self.workers} trials at once")
                time.sleep(1)
            started = time.time()
            time.sleep(random.uniform(15, 25))
        for step in range(POINTS):
            # Level until the end, so that no run is pruned.
            report({"step": step, "loss": 100.0})
        return Outcome({"loss": loss, "started": started, "ended": time.time()})
