"""The order of the jobs that are ready: the longest way to the sweep's end goes first."""

import math
from collections import defaultdict, deque

from gamrl_ray.results.cells import Cell
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.records import Record
from gamrl_ray.sweep.jobs import Job


class JobQueue:
    def __init__(self) -> None:
        self._urgent: deque[Job] = deque()
        self._runs: dict[Cell, deque[Job]] = {}
        self._seconds: dict[Cell, deque[float]] = defaultdict(lambda: deque(maxlen=10))

    def __bool__(self) -> bool:
        return bool(self._urgent or self._runs)

    def note(self, record: Record) -> None:
        if record.status != "failed":
            self._seconds[record.setting.cell].append(record.seconds)

    def push(self, job: Job, is_urgent: bool = False) -> None:
        queue = self._urgent if is_urgent else self._runs.setdefault(job.setting.cell, deque())
        queue.append(job)

    def pop(self, plan: Plan) -> Job:
        if self._urgent:
            return self._urgent.popleft()
        cell = max(self._runs, key=lambda cell: self._time_left(cell, plan))
        job = self._runs[cell].popleft()
        if not self._runs[cell]:
            del self._runs[cell]
        return job

    def _time_left(self, cell: Cell, plan: Plan) -> tuple[float, float]:
        """Of the runs that must follow one another. A cell not yet timed may be the longest."""
        trial, seconds = self._runs[cell][0].setting.proposal, self._seconds[cell]
        rounds = 1 + (0 if trial is None else (plan.budgets[cell] - trial) / plan.search_batch)
        return rounds * (sum(seconds) / len(seconds) if seconds else math.inf), rounds
