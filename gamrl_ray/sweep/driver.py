"""A whole sweep: plan, run, record, and write the tables."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gamrl_ray import console
from gamrl_ray.options import build
from gamrl_ray.report.publish import write_report
from gamrl_ray.report.render import for_terminal
from gamrl_ray.report.search_tables import best_so_far
from gamrl_ray.results.folder import Say, SweepFolder
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.sweep.config import sweep_settings, write_config
from gamrl_ray.sweep.cost import (
    PROBE_SECONDS,
    Cost,
    Timings,
    cells_to_probe,
    cost_of,
    probe,
    runs_left,
)
from gamrl_ray.sweep.mirroring import Mirroring
from gamrl_ray.sweep.planning import make_plan, sized_for
from gamrl_ray.sweep.progress import ProgressView
from gamrl_ray.sweep.result import SweepResult
from gamrl_ray.sweep.scheduler import Scheduler
from gamrl_ray.sweep.settings import RESULTS, SweepSettings
from gamrl_ray.sweep.studies import Database, importances
from gamrl_ray.sweep.workers import Workers
from gamrl_ray.tasks.base import Task
from gamrl_ray.tracking.tracker import Tracker
from gamrl_ray.user_code.importing import remember_folder


def run_sweep(task: Task, config: str | Path | None = None, **settings: Any) -> SweepResult:
    """Run or carry on a sweep and write its tables. Takes the flags of `gamrl sweep` by name."""
    from gamrl_ray.sweep.on_ray.workers import RayWorkers  # here, since Ray is slow to import

    given = sweep_settings(Path(config), task, settings) if config else settings
    asked = build(SweepSettings, given)
    if asked.dry_run:
        limit = min(asked.trial_timeout or PROBE_SECONDS, PROBE_SECONDS)
        cost = estimated(task, asked, RayWorkers(replace(asked, trial_timeout=limit)), limit)
        print(cost)
        return SweepResult(_folder(task, asked).path, [], [], cost)
    with completed(task, asked, RayWorkers(asked)) as (folder, tracker):
        ranking = folder.ranking(console.say)
        console.errors.print(for_terminal(best_so_far(ranking)))
        write_report(ranking, folder.tables, importances(ranking))
        tracker.finish(importances)
    no_winner = [str(cell) for cell in ranking.plan.cells if ranking.winner(cell) is None]
    return SweepResult(folder.path, ranking.runs(), no_winner)


def _folder(task: Task, asked: SweepSettings) -> SweepFolder:
    return SweepFolder(asked.out or RESULTS / task.name)


def _stored_plan(folder: SweepFolder) -> Plan | None:
    return folder.read_plan() if folder.plan_path.exists() else None


def estimated(
    task: Task, asked: SweepSettings, workers: Workers, limit: float, say: Say = console.say
) -> Cost:
    """Writes nothing. `limit` is the seconds after which the workers stop a job."""
    experiment, folder = Experiment(task), _folder(task, asked)
    folder.check_is_free()
    stored = _stored_plan(folder)
    plan, cells = make_plan(experiment, asked, stored, say)
    records = list(folder.records(say)) if stored else []
    with workers.started(experiment, plan, cells) as slots:
        plan = plan if stored or asked.search_batch else sized_for(plan, slots)
        ranking = Ranking(plan, records)
        if asked.retry_failed:
            ranking.forget_failures()
        timed = [run for run in ranking.runs() if run.status != "failed"]
        known = Timings(timed, limit)
        unknown = [x for x in cells if any(runs_left(ranking, x).values()) and not known.has(x)]
        probed = probe(plan, cells_to_probe(unknown), workers, say) if unknown else []
    cost = cost_of(ranking, cells, folder, Timings(timed + probed, limit), slots)
    return replace(cost, is_lower_bound=any(run.status == "failed" for run in probed))


@contextmanager
def completed(
    task: Task, asked: SweepSettings, workers: Workers, say: Say = console.say
) -> Iterator[tuple[SweepFolder, Tracker]]:
    """Runs all that the folder lacks, and then keeps it locked and mirrored for the caller."""
    experiment, folder = Experiment(task), _folder(task, asked)
    folder.check_is_free()
    mirroring = Mirroring(folder, asked.mirror)
    mirroring.pull()
    if not folder.plan_path.exists():
        remember_folder(folder.path)
    # Bad input is refused before the folder is made. Under the lock, the plan is made for good.
    _, cells = make_plan(experiment, asked, _stored_plan(folder), lambda message: None)
    tasks = (experiment.at(cell.options, cell.algorithm).task for cell in cells)
    for caution in dict.fromkeys(each for task in tasks for each in task.cautions()):
        say(f"warning: {caution}")
    tracker = Tracker(folder, asked.wandb_mode, asked.wandb)
    with closing(tracker), folder.locked(), closing(mirroring):
        stored = _stored_plan(folder)
        plan, cells = make_plan(experiment, asked, stored, say)
        scheduler = Scheduler(folder, plan, asked.retries, asked.retry_failed, say)

        def begin(plan: Plan) -> None:
            folder.write_plan(plan)
            write_config(folder.config_path, task, plan)
            scheduler.start(plan, cells)
            scheduler.listeners.append(Database(folder.optuna_path, scheduler.ranking, say).follow)
            tracker.start()
            mirroring.start()

        if stored:
            begin(plan)
        if not stored or not scheduler.is_finished:
            with workers.started(experiment, plan, cells) as slots:
                if not stored:  # a new plan's search batch follows the cluster's size
                    begin(plan if asked.search_batch else sized_for(plan, slots))
                console.say(f"{plan.name} in {folder.path}: {plan.runs} runs, {slots} at once")
                with ProgressView(scheduler.ranking) as progress:
                    scheduler.listeners += [progress.note, tracker.record]
                    workers.run(scheduler, tracker.points)
        folder.remove_checkpoints()
        yield folder, tracker
