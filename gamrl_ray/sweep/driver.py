"""A whole sweep: plan, run, record, and write the tables."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from gamrl_ray import console
from gamrl_ray.options import build
from gamrl_ray.report.publish import write_report
from gamrl_ray.report.render import for_terminal
from gamrl_ray.report.search_tables import best_so_far
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import Say, SweepFolder
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.records import Setting, Values
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.sweep.config import sweep_settings, write_config
from gamrl_ray.sweep.mirroring import Mirroring
from gamrl_ray.sweep.planning import make_plan, sized_for
from gamrl_ray.sweep.progress import ProgressView
from gamrl_ray.sweep.result import SweepResult
from gamrl_ray.sweep.scheduler import Scheduler
from gamrl_ray.sweep.settings import RESULTS, SweepSettings
from gamrl_ray.sweep.studies import Database, importances
from gamrl_ray.tasks.base import Task
from gamrl_ray.tracking.tracker import Tracker
from gamrl_ray.user_code.importing import remember_folder


class Workers(Protocol):
    """Where jobs are done: a Ray cluster."""

    def started(
        self, experiment: Experiment, plan: Plan, cells: list[Cell]
    ) -> AbstractContextManager[int]:
        """Gives the number of jobs that can run at once."""

    def run(self, scheduler: Scheduler, watch: Callable[[Setting, list[Values]], None]) -> None:
        """Do the scheduler's jobs until it has none. `watch` hears of running trials' curves."""


def run_sweep(task: Task, config: str | Path | None = None, **settings: Any) -> SweepResult:
    """Run or carry on a sweep and write its tables. Takes the flags of `gamrl sweep` by name."""
    from gamrl_ray.sweep.on_ray.workers import RayWorkers  # here, since Ray is slow to import

    given = sweep_settings(Path(config), task, settings) if config else settings
    asked = build(SweepSettings, given)
    with completed(task, asked, RayWorkers(asked)) as (folder, tracker):
        ranking = folder.ranking(console.say)
        console.errors.print(for_terminal(best_so_far(ranking)))
        write_report(ranking, folder.tables, importances(ranking))
        tracker.finish(importances)
    no_winner = [str(cell) for cell in ranking.plan.cells if ranking.winner(cell) is None]
    return SweepResult(folder.path, ranking.runs(), no_winner)


@contextmanager
def completed(
    task: Task, asked: SweepSettings, workers: Workers, say: Say = console.say
) -> Iterator[tuple[SweepFolder, Tracker]]:
    """Runs all that the folder lacks, and then keeps it locked and mirrored for the caller."""
    experiment, folder = Experiment(task), SweepFolder(asked.out or RESULTS / task.name)

    def stored_plan() -> Plan | None:
        return folder.read_plan() if folder.plan_path.exists() else None

    folder.check_is_free()
    mirroring = Mirroring(folder, asked.mirror)
    mirroring.pull()
    if not folder.plan_path.exists():
        remember_folder(folder.path)
    # Bad input is refused before the folder is made. Under the lock, the plan is made for good.
    _, cells = make_plan(experiment, asked, stored_plan(), lambda message: None)
    tasks = (experiment.at(cell.options, cell.algorithm).task for cell in cells)
    for caution in dict.fromkeys(each for task in tasks for each in task.cautions()):
        say(f"warning: {caution}")
    tracker = Tracker(folder, asked.wandb_mode, asked.wandb)
    with closing(tracker), folder.locked(), closing(mirroring):
        stored = stored_plan()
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
