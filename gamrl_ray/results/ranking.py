"""A sweep's records set against its plan: what is finished, and which trial wins."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from gamrl_ray.results.plan import Cell, Plan
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.storage import Json, digest


@dataclass(frozen=True)
class Winner:
    trial: int
    params: Json
    score: float


def _evaluation_key(setting: Setting) -> str:
    return digest([setting.size, setting.algorithm, setting.seed, setting.variant, setting.params])


@dataclass
class _Attempt:
    """A trial's settings, and its runs by seed and variant."""

    params: Json
    runs: dict[tuple[int, str], Record] = field(default_factory=dict)

    def rank(self) -> tuple[int, str]:
        return sum(run.status != "failed" for run in self.runs.values()), digest(self.params)


class Ranking:
    def __init__(self, plan: Plan, records: Iterable[Record] = ()) -> None:
        self.plan = plan
        # Multiplying by this turns the objective into a loss.
        self.sign = 1 if plan.layout.minimise else -1
        # A folder of format 1 can hold a failed trial beside a retry with other settings.
        self._attempts: dict[tuple[Cell, int], dict[str, _Attempt]] = defaultdict(dict)
        self._search: dict[tuple[Cell, int], _Attempt] = {}
        self._evaluations: dict[str, Record] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        setting = record.setting
        if setting.proposal is None:
            self._evaluations[_evaluation_key(setting)] = record
            return
        place = Cell(setting.size, setting.algorithm), setting.proposal
        attempt = self._attempts[place].setdefault(digest(setting.params), _Attempt(setting.params))
        attempt.runs[setting.seed, setting.variant] = record
        self._search[place] = max(self._attempts[place].values(), key=_Attempt.rank)

    def forget_failures(self) -> None:
        """Count failed runs as not run. Their settings stay, so a retry replaces their records."""
        self._evaluations = {k: v for k, v in self._evaluations.items() if v.status != "failed"}
        for attempt in self._search.values():
            attempt.runs = {k: v for k, v in attempt.runs.items() if v.status != "failed"}

    def _runs(self, cell: Cell, number: int) -> dict[tuple[int, str], Record]:
        attempt = self._search.get((cell, number))
        return attempt.runs if attempt else {}

    def has(self, setting: Setting) -> bool:
        if setting.proposal is None:
            return _evaluation_key(setting) in self._evaluations
        cell = Cell(setting.size, setting.algorithm)
        return (setting.seed, setting.variant) in self._runs(cell, setting.proposal)

    def params(self, cell: Cell, number: int) -> Json | None:
        attempt = self._search.get((cell, number))
        return attempt.params if attempt else None

    def trial(self, cell: Cell, number: int) -> list[Record]:
        return [record for _, record in sorted(self._runs(cell, number).items())]

    def is_finished(self, cell: Cell, number: int) -> bool:
        return len(self._runs(cell, number)) == self.plan.tuning_seeds * len(self.plan.variants)

    def score(self, record: Record) -> float | None:
        """A run's objective, or for a pruned run the best that it had reached."""
        metric = self.plan.layout.objective.metric
        if record.status == "pruned":
            reached = [value for point in record.curve if (value := point.get(metric)) is not None]
            return min(reached, key=lambda value: self.sign * value, default=None)
        return record.metrics.get(metric) if record.status == "ok" else None

    def loss(self, cell: Cell, number: int) -> float:
        """What the search is told of a finished trial. A run without a score is the worst."""
        scores = [self.score(record) for record in self.trial(cell, number)]
        return fmean(math.inf if score is None else self.sign * score for score in scores)

    def winner(self, cell: Cell) -> Winner | None:
        """The best so far of the trials whose runs all ended well."""
        candidates = [
            number
            for number in range(self.plan.budgets[cell])
            if self.is_finished(cell, number)
            and all(record.status == "ok" for record in self.trial(cell, number))
        ]
        if not candidates:
            return None
        best = min(candidates, key=lambda number: self.loss(cell, number))
        params = self.trial(cell, best)[0].setting.params
        return Winner(best, params, self.sign * self.loss(cell, best))

    def search_runs(self, cell: Cell) -> list[Record]:
        numbers = range(self.plan.budgets[cell])
        return [record for number in numbers for record in self.trial(cell, number)]

    def evaluation_runs(self, cell: Cell) -> list[Record]:
        """Of the present winner. Those of a former winner stay on disk, and count for nothing."""
        winner = self.winner(cell)
        settings = self.plan.settings(cell, winner.params, None) if winner else []
        return [self._evaluations[_evaluation_key(each)] for each in settings if self.has(each)]

    def runs(self) -> list[Record]:
        cells = self.plan.budgets
        return [run for c in cells for run in self.search_runs(c) + self.evaluation_runs(c)]
