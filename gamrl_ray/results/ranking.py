"""A sweep's records set against its plan: what is finished, and which trial wins."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from operator import le
from statistics import fmean
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.layout import Objective
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import Json, digest


@dataclass(frozen=True)
class Winner:
    trial: int
    params: Json
    score: float


@dataclass
class _Attempt:
    """A trial's settings, and its runs by seed and variant."""

    params: Json
    runs: dict[tuple[int, str], Record] = field(default_factory=dict)

    def rank(self) -> tuple[int, str]:
        return sum(run.status != "failed" for run in self.runs.values()), digest(self.params)


def _evaluation_key(setting: Setting) -> str:
    return digest([str(setting.cell), setting.seed, setting.variant, setting.params])


class Ranking:
    def __init__(self, plan: Plan, records: Iterable[Record] = ()) -> None:
        self.plan = plan
        self.sign = plan.objective.sign
        # One number can have had several settings: if the search space has changed.
        self._attempts: dict[tuple[Cell, int], dict[str, _Attempt]] = defaultdict(dict)
        self._search: dict[tuple[Cell, int], _Attempt] = {}
        self._places: dict[tuple[Cell, str], tuple[Cell, int]] = {}
        self._evaluations: dict[str, Record] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        """Runs of other code, and trials outside the search space, are left out."""
        setting = record.setting
        if setting.cell not in self.plan.budgets:
            return
        if setting.code != (space := self.plan.space(setting.cell)).fingerprint:
            return
        if setting.proposal is None:
            self._evaluations[_evaluation_key(setting)] = record
        elif space.holds(setting.params):
            place = setting.cell, setting.proposal
            attempts = self._attempts[place]
            attempt = attempts.setdefault(digest(setting.params), _Attempt(setting.params))
            attempt.runs[setting.seed, setting.variant] = record
            self._search[place] = max(attempts.values(), key=_Attempt.rank)
            if self.plan.sampler == "grid":
                point = place[0], digest(space.searched(setting.params))
                if self._places.setdefault(point, place) != place or len(attempts) > 1:
                    self._drop_repeats(place[0], space)

    def _drop_repeats(self, cell: Cell, space: SearchSpace) -> None:
        """A grid that was narrowed and widened again can have one point under two numbers."""
        taken = set()
        for place in sorted((x for x in self._attempts if x[0] == cell), key=lambda x: x[1]):
            self._search.pop(place, None)
            for attempt in sorted(self._attempts[place].values(), key=_Attempt.rank, reverse=True):
                if (point := digest(space.searched(attempt.params))) not in taken:
                    self._search[place] = attempt
                    taken.add(point)
                    break

    def forget_failures(self) -> None:
        """Count failed runs as not run. Their settings stay, so a retry replaces their records."""
        self._evaluations = {k: v for k, v in self._evaluations.items() if v.status != "failed"}
        for attempt in self._search.values():
            attempt.runs = {k: v for k, v in attempt.runs.items() if v.status != "failed"}

    def record_of(self, setting: Setting) -> Record | None:
        if setting.proposal is None:
            return self._evaluations.get(_evaluation_key(setting))
        attempt = self._search.get((setting.cell, setting.proposal))
        return attempt.runs.get((setting.seed, setting.variant)) if attempt else None

    def _recorded(self, settings: list[Setting]) -> list[Record]:
        return list(filter(None, map(self.record_of, settings)))

    def params(self, cell: Cell, number: int) -> Json | None:
        attempt = self._search.get((cell, number))
        return attempt.params if attempt else None

    def trial(self, cell: Cell, number: int, is_final: bool = False) -> list[Record]:
        """Its runs on the tuning seeds, or on the further ones of a finalist."""
        runs = attempt.runs if (attempt := self._search.get((cell, number))) else {}
        keys = product(self.plan.seeds("search", is_final), self.plan.variants)
        return [runs[key] for key in keys if key in runs]

    def is_finished(self, cell: Cell, number: int) -> bool:
        return len(self.trial(cell, number)) == self.plan.tuning_seeds * len(self.plan.variants)

    def finished(self, cell: Cell) -> list[int]:
        return [n for n in range(self.plan.budgets[cell]) if self.is_finished(cell, n)]

    def score(self, record: Record, objective: Objective | None = None) -> float | None:
        """A run's objective, or for a pruned run the best that it had reached."""
        metric = (objective or self.plan.objective).metric
        if record.status == "pruned":
            reached = [value for point in record.curve if (value := point.get(metric)) is not None]
            return min(reached, key=lambda value: self.sign * value, default=None)
        return record.figure(metric) if record.status == "ok" else None

    def loss(self, cell: Cell, number: int) -> float:
        """Of a finished trial. A run without a score is the worst."""
        return self._loss(self.trial(cell, number))

    def losses(self, cell: Cell, number: int) -> list[float]:
        """One for each objective. This is what the search is told."""
        return [self._loss(self.trial(cell, number), each) for each in self.plan.objectives]

    def _loss(self, runs: list[Record], objective: Objective | None = None) -> float:
        scores = (self.score(run, objective) for run in runs)
        sign = (objective or self.plan.objective).sign
        return fmean(math.inf if score is None else sign * score for score in scores)

    def front(self, cell: Cell) -> list[int]:
        """The Pareto front: the trials that no other beats on one objective and matches on all."""
        losses = {number: self.losses(cell, number) for number in self.best_first(cell)}
        front: list[int] = []
        # In this order, only an earlier trial can beat a later one.
        for number in sorted(losses, key=losses.__getitem__):
            own = losses[number]
            is_beaten = any(losses[x] != own and all(map(le, losses[x], own)) for x in front)
            if max(own) < math.inf and not is_beaten:
                front.append(number)
        return front

    def best_first(self, cell: Cell) -> list[int]:
        """The trials whose runs all ended well."""
        numbers = [
            n for n in self.finished(cell) if all(x.status == "ok" for x in self.trial(cell, n))
        ]
        return sorted(numbers, key=lambda number: self.losses(cell, number))

    def finalist_settings(self, cell: Cell) -> list[Setting]:
        """None until the search is over."""
        if not self.plan.finalists or len(self.finished(cell)) < self.plan.budgets[cell]:
            return []
        return [
            setting
            for number in self.best_first(cell)[: self.plan.finalists]
            for setting in self.plan.settings(cell, self.params(cell, number) or {}, number, True)
        ]

    def winner(self, cell: Cell) -> Winner | None:
        """The best trial so far. Once its finalists have all run, the best on all tuning seeds."""
        runs = {number: self.trial(cell, number) for number in self.best_first(cell)[:1]}
        finals = self.finalist_settings(cell)
        if finals and len(self._recorded(finals)) == len(finals):
            numbers = dict.fromkeys(setting.proposal or 0 for setting in finals)
            runs = {n: self.trial(cell, n) + self.trial(cell, n, is_final=True) for n in numbers}
        losses = {n: loss for n, each in runs.items() if (loss := self._loss(each)) < math.inf}
        if not losses:
            return None
        best = min(losses, key=losses.__getitem__)
        return Winner(best, runs[best][0].setting.params, self.sign * losses[best])

    def best_cells(self, values: Mapping[str, Any]) -> list[tuple[Cell, Winner]]:
        """The winners with these values on their axes, which may be given as text.

        The first is at the largest size and at each added axis's first value, and there the
        algorithm that the search scored best. Scores need not compare along any other axis.
        """
        asked = {axis: str(value) for axis, value in values.items() if value is not None}
        for axis in asked.keys() - self.plan.axes.keys():
            raise UserError(f"the sweep has no axis {axis!r}, but {', '.join(self.plan.axes)}")
        found = [
            (cell, winner)
            for cell in self.plan.cells
            if all(
                asked.get(axis, str(own)).lower() == str(own).lower() for axis, own in cell.items()
            )
            if (winner := self.winner(cell))
        ]
        cells = ", ".join(map(str, self.plan.budgets))
        require(found, f"the sweep has no such winner; its cells are {cells}")

        def rank(cell: Cell, winner: Winner) -> tuple[object, ...]:
            places = (x.index(cell.get(axis, x[0])) for axis, x in self.plan.grid.items())
            return -cell.size, *places, self.sign * winner.score

        return sorted(found, key=lambda each: rank(*each))

    def winner_settings(self, cell: Cell) -> list[Setting]:
        """A former winner's runs stay on disk, and count for nothing."""
        winner = self.winner(cell)
        return self.plan.settings(cell, winner.params, None) if winner else []

    def default_settings(self, cell: Cell) -> list[Setting]:
        if not self.plan.eval_default:
            return []
        space, winner = self.plan.space(cell), self.winner(cell)
        is_winner = winner and space.implied | winner.params == space.implied | space.defaults
        return self.plan.settings(
            cell, winner.params if winner and is_winner else space.defaults, None
        )

    def evaluation_settings(self, cell: Cell) -> list[Setting]:
        """The winner's runs, and the default setting's where they are asked for and differ."""
        return self.winner_settings(cell) + self._default_apart_from_winner(cell)

    def _default_apart_from_winner(self, cell: Cell) -> list[Setting]:
        defaults = self.default_settings(cell)
        return defaults if defaults and defaults != self.winner_settings(cell) else []

    def search_runs(self, cell: Cell) -> list[Record]:
        return [
            run for number in range(self.plan.budgets[cell]) for run in self.trial(cell, number)
        ]

    def evaluation_runs(self, cell: Cell) -> list[Record]:
        return self._recorded(self.winner_settings(cell))

    def default_runs(self, cell: Cell) -> list[Record]:
        return self._recorded(self.default_settings(cell))

    def _extra_settings(self, cell: Cell) -> dict[str, list[Setting]]:
        defaults = self._default_apart_from_winner(cell)
        return {"finalist": self.finalist_settings(cell), "default": defaults}

    def roles(self, cell: Cell) -> dict[str, list[Record]]:
        """Each run that counts, once, by what it is for."""
        extra = {role: self._recorded(each) for role, each in self._extra_settings(cell).items()}
        return {"trial": self.search_runs(cell), "winner": self.evaluation_runs(cell)} | extra

    def runs(self, *cells: Cell) -> list[Record]:
        groups = (runs for cell in cells or self.plan.budgets for runs in self.roles(cell).values())
        return [run for runs in groups for run in runs]

    def planned_runs(self) -> int:
        """Finalists count from when they are known."""
        extra = (each for cell in self.plan.cells for each in self._extra_settings(cell).values())
        return self.plan.runs + sum(map(len, extra))
