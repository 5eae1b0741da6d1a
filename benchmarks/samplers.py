"""The CPU time that a search needs to equal 20 random trials a cell, on stored curves."""

import json
import math
import tempfile
import time
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.measuring import FIGURES, show
from gamrl_ray import MdpTask, MotifTask
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record
from gamrl_ray.runs.executing import prepare, run_setting
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.seeding import CPU
from gamrl_ray.storage import Bundle, Json, digest
from gamrl_ray.sweep.jobs import Job
from gamrl_ray.sweep.planning import make_plan, sized_for
from gamrl_ray.sweep.scheduler import Scheduler
from gamrl_ray.sweep.settings import SweepSettings
from gamrl_ray.tasks.base import Task

TRIALS, REPEATS, CELLS = 20, 10, 4
RATES = np.geomspace(1e-4, 1e-1, 10).tolist()
BATCHES = [16, 32, 64, 128]


@dataclass(frozen=True)
class Problem:
    task: Task
    settings: Json
    # The stored values of each searched setting. A trial gets the nearest, on a log scale.
    values: dict[str, list[float]]

    def plan(self, **settings: object) -> Plan:
        search = {name: f"{x[0]}..{x[-1]}" for name, x in self.values.items()}
        given = self.settings | {"search": search, "num_samples": TRIALS * CELLS} | settings
        plan, _ = make_plan(Experiment(self.task), SweepSettings(**given), None, print)
        return replace(sized_for(plan, slots=2), eval_seeds=0)

    def nearest(self, params: Json) -> Json:
        return {
            name: min(values, key=lambda value: abs(math.log(value / params[name])))
            for name, values in self.values.items()
        }


PROBLEMS = {
    "a GAM at four sizes": Problem(
        MotifTask(motif="10001011", length=16, max_updates=200, target_ess=600),
        {"sizes": [100, 200, 500, 1000], "algorithms": ["dpg_off"]}
        | {"fix": {"swap_test": "kl", "swap_interval": 1, "swap_margin": 0}},
        {"lr": RATES, "batch_size": BATCHES},
    ),
    "four exact energies": Problem(
        MotifTask(energy="exact", motif="101100", length=12, max_updates=200, target_ess=600),
        {"grid": {"motif": ["101100", "0111010", "110011", "0010111"]}, "sizes": [500]}
        | {"algorithms": ["dpg_baseline"]},
        {"lr": RATES, "batch_size": BATCHES},
    ),
    "an MDP at four budgets": Problem(
        MdpTask("access-control"),
        {"sizes": [100, 200, 300, 400], "algorithms": ["actor_critic"]},
        {"lr": np.geomspace(1e-3, 1, 10).tolist(), "critic_lr": [0.01, 0.04, 0.2, 1.0]},
    ),
}
Curves = dict[tuple[Cell, str], Record]


def stored_curves(name: str, problem: Problem) -> Curves:
    """A whole run at every stored setting of every cell. They are made once, and kept."""
    path, experiment, plan = (
        FIGURES / f"curves/{name}.json",
        Experiment(problem.task),
        problem.plan(),
    )
    if not path.exists():
        runs = []
        for cell in plan.cells:
            points = (
                dict(zip(problem.values, x, strict=True)) for x in product(*problem.values.values())
            )
            settings = [plan.settings(cell, plan.space(cell).setting(x), 0)[0] for x in points]
            prepared = prepare(experiment, settings[0], CPU)
            runs += [run_setting(experiment, x, prepared, CPU)[0].to_json() for x in settings]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(runs))
    records = (Record.from_json(each, path) for each in json.loads(path.read_text()))
    return {(x.setting.cell, digest(problem.nearest(x.setting.params))): x for x in records}


def replayed(job: Job, whole: Record, prunes: bool) -> Record:
    record = replace(whole, run_id=job.key, setting=job.setting, exhibits=[])
    for reports in range(1, len(whole.curve) + 1) if prunes and job.peers else ():
        if job.peers.are_ahead_of(curve := whole.curve[:reports]):
            seconds = whole.cpu_seconds * reports / len(whole.curve)
            return replace(record, status="pruned", curve=curve, cpu_seconds=seconds, metrics={})
    return record


def search(problem: Problem, curves: Curves, plan: Plan, prunes: bool) -> Ranking:
    with tempfile.TemporaryDirectory() as scratch:
        scheduler = Scheduler(SweepFolder(Path(scratch)), plan, 0, False, print)
        scheduler.start(plan, plan.cells)
        while job := scheduler.next_job():
            if job.preparation:
                whole = curves[job.setting.cell, digest(problem.nearest(job.setting.params))]
                scheduler.done(job, replayed(job, whole, prunes), None)
            else:
                scheduler.done(job, None, Bundle())
    return scheduler.ranking


def progress(ranking: Ranking, curves: Curves) -> np.ndarray:
    """`[CPU seconds or regret, trial]`. Regret is 0 at the best setting, and 1 at the median."""
    by_cell = []
    for cell in ranking.plan.cells:
        scores = (ranking.score(run) for (own, _), run in curves.items() if own == cell)
        every = [math.inf if score is None else ranking.sign * score for score in scores]
        runs = ranking.search_runs(cell)
        losses = [
            ranking.loss(cell, n) if x.status == "ok" else math.inf for n, x in enumerate(runs)
        ]
        regret = (np.minimum.accumulate(losses) - min(every)) / (np.median(every) - min(every))
        by_cell.append([np.cumsum([run.cpu_seconds for run in runs]), regret])
    return np.mean(by_cell, axis=0)


def repeated(
    problem: Problem, curves: Curves, sampler: str, prunes: bool = True, shares: bool = True
) -> tuple[np.ndarray, float]:
    """The mean progress, and the search's own seconds a trial."""
    started, found = time.process_time(), []
    for seed in range(REPEATS):
        plan = problem.plan(sampler=sampler, search_seed=seed)
        plan = plan if shares else replace(plan, neighbours={})
        found.append(progress(search(problem, curves, plan, prunes), curves))
    return np.mean(found, axis=0), (time.process_time() - started) / (REPEATS * TRIALS * CELLS)


SEARCHES: dict[str, Json] = {
    "tpe": {"sampler": "tpe"},
    "tpe, no neighbours": {"sampler": "tpe", "shares": False},
    "tpe, no pruning": {"sampler": "tpe", "prunes": False},
    "qmc": {"sampler": "qmc"},
    "gp": {"sampler": "gp"},
}


def main() -> None:
    for name, problem in PROBLEMS.items():
        curves = stored_curves(name, problem)
        (spent, reached), _ = repeated(problem, curves, "random", prunes=False)
        show(f"{name}, random", f"regret {reached[-1]:.4f} for {spent[-1]:.0f} s a cell")
        for label, options in SEARCHES.items():
            (seconds, regret), own = repeated(problem, curves, **options)
            enough = seconds[regret <= reached[-1]]
            share = f"{enough[0] / spent[-1]:.2f} of its time" if len(enough) else "not reached"
            show(f"  {label}", f"{share}; last regret {regret[-1]:.4f}; {own:.3f} s a trial")
