"""What a sweep would cost, from the folder's records or from a short probe."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from gamrl_ray.errors import require
from gamrl_ray.results.cells import SIZE, Cell
from gamrl_ray.results.folder import Say, SweepFolder
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Phase, Record
from gamrl_ray.sweep.scheduler import Scheduler
from gamrl_ray.sweep.workers import Workers

# A probe's job is stopped after this long, and then gives only a lower bound.
PROBE_SECONDS = 180.0
PHASES: tuple[Phase, ...] = "search", "eval"


@dataclass(frozen=True)
class Cost:
    cells: int
    trials: int
    runs: int
    # The rest is of the work that the folder lacks.
    runs_left: int
    core_hours: float
    wall_hours: float
    slots: int
    is_lower_bound: bool = False

    def __str__(self) -> str:
        counts = f"{self.cells:,} cells, {self.trials:,} trials, {self.runs:,} runs"
        if not self.runs_left:
            return f"{counts}, all of which have ended."
        hours = self.wall_hours
        wall = f"{hours:,.1f} hours" if hours >= 2 else f"{math.ceil(60 * hours)} minute(s)"
        return (
            f"{counts}, of which {self.runs_left:,} are still to run.\n"
            f"{'More than' if self.is_lower_bound else 'About'} {self.core_hours:,.2f} core-hours, "
            f"and {wall} with {self.slots} runs at once."
        )


class Timings:
    """The mean seconds of runs and of their preparations. Other sizes are interpolated."""

    def __init__(self, records: Iterable[Record], limit: float) -> None:
        """A failed run counts as having taken `limit`."""
        self._seen: dict[tuple[Cell, Phase], dict[int, list[tuple[float, float]]]] = {}
        for record in records:
            own, prepared = record.setting, record.provenance.get("prepare_seconds", 0.0)
            sizes = self._seen.setdefault((own.cell.without(SIZE), own.phase), {})
            seconds = limit if record.status == "failed" else record.seconds
            sizes.setdefault(own.size, []).append((seconds, prepared))

    def has(self, cell: Cell) -> bool:
        return cell.size in self._seen.get((cell.without(SIZE), "search"), ())

    def of(self, cell: Cell, phase: Phase) -> tuple[float, float]:
        """A run's seconds, and its preparation's."""
        kin = cell.without(SIZE)
        seen = self._seen.get((kin, "search"), {}) | self._seen.get((kin, phase), {})
        sizes = sorted(seen)
        run, preparation = (
            float(np.interp(math.log(cell.size), np.log(sizes), means))
            for means in np.array([np.mean(seen[size], axis=0) for size in sizes]).T
        )
        return run, preparation


def runs_left(ranking: Ranking, cell: Cell) -> dict[Phase, int]:
    plan = ranking.plan
    trials = plan.budgets[cell] * plan.tuning_seeds
    finals = min(plan.finalists, plan.budgets[cell]) * plan.finalist_seeds
    if len(ranking.finished(cell)) < plan.budgets[cell]:
        search = (trials + finals) * len(plan.variants) - len(ranking.search_runs(cell))
        # More trials may give another winner, which is then evaluated afresh.
        return {
            "search": search,
            "eval": plan.eval_seeds * (1 + plan.eval_default) * len(plan.variants),
        }
    return {
        "search": sum(not ranking.record_of(x) for x in ranking.finalist_settings(cell)),
        "eval": sum(not ranking.record_of(x) for x in ranking.evaluation_settings(cell)),
    }


def cost_of(
    ranking: Ranking, cells: list[Cell], folder: SweepFolder, timings: Timings, slots: int
) -> Cost:
    plan, left = ranking.plan, {cell: runs_left(ranking, cell) for cell in cells}
    work, longest_chain, last_runs = 0.0, 0.0, [0.0]
    preparations: dict[str, list[float]] = defaultdict(list)
    for cell in (each for each in cells if any(left[each].values())):
        space, chain = plan.space(cell), 0.0
        for phase in (each for each in PHASES if left[cell][each]):
            run, preparation = timings.of(cell, phase)
            settings = plan.settings(cell, space.defaults, None if phase == "eval" else 0)
            work += run * left[cell][phase]
            if phase == "search" and space.searches_prior:
                work += preparation * left[cell][phase]
            for key in (plan.replicate_of(x).key(space.preparation_id) for x in settings):
                if not folder.cache_path(key).exists():
                    preparations[key].append(preparation)
            at_once = len(settings) * (plan.search_batch if phase == "search" else 2)
            chain += preparation + run * math.ceil(left[cell][phase] / at_once)
            last_runs.append(run)
        longest_chain = max(longest_chain, chain)
    work += sum(map(fmean, preparations.values()))
    # Slots empty one by one while the last runs end.
    wall = max(work / slots + max(last_runs) / 2, longest_chain)
    to_run = sum(sum(each.values()) for each in left.values())
    trials = sum(plan.budgets.values())
    runs = max(ranking.planned_runs(), to_run)
    return Cost(len(plan.cells), trials, runs, to_run, work / 3600, wall / 3600, slots)


def cells_to_probe(cells: list[Cell]) -> list[Cell]:
    """Of those that differ only in size: the smallest, the middle one and the largest."""
    kin: dict[Cell, list[Cell]] = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.size):
        kin[cell.without(SIZE)].append(cell)
    return list(dict.fromkeys(x[place] for x in kin.values() for place in (0, len(x) // 2, -1)))


def probe(plan: Plan, cells: list[Cell], workers: Workers, say: Say) -> list[Record]:
    """One trial and one evaluation run for each cell, in a folder that is thrown away."""
    budgets = dict.fromkeys(cells, 1)
    small = replace(plan, budgets=budgets, variants=plan.variants[:1], tuning_seeds=1, eval_seeds=1)
    small = replace(small, finalists=0, eval_default=False)
    say(f"Timing the default setting in {len(cells)} cell(s)")
    records: list[Record] = []
    with tempfile.TemporaryDirectory() as scratch:
        scheduler = Scheduler(SweepFolder(scratch), small, 0, False, say)
        scheduler.listeners.append(records.append)
        scheduler.start(small, cells)
        workers.run(scheduler, lambda setting, points: None)
    for record in records:
        is_fault = record.status == "failed" and "--trial-timeout" not in record.reason
        require(not is_fault, f"a run of {record.setting.cell} failed: {record.reason}")
    return records
