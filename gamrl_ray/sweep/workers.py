"""What a sweep needs of whatever does its jobs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from gamrl_ray.results.cells import Cell
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.records import Setting, Values
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.sweep.scheduler import Scheduler


class Workers(Protocol):
    def started(
        self, experiment: Experiment, plan: Plan, cells: list[Cell]
    ) -> AbstractContextManager[int]:
        """Gives the number of jobs that can run at once."""

    def run(self, scheduler: Scheduler, watch: Callable[[Setting, list[Values]], None]) -> None:
        """Do the scheduler's jobs until it has none. `watch` hears of running trials' curves."""
