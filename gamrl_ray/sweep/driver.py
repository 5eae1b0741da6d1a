"""A whole sweep, from its arguments to its tables."""

from contextlib import closing
from pathlib import Path
from typing import Any

from gamrl_ray.console import errors, say
from gamrl_ray.options import build
from gamrl_ray.report.publish import write_report
from gamrl_ray.report.render import for_terminal
from gamrl_ray.report.search_tables import best_so_far
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.plan import Plan
from gamrl_ray.sweep.config import sweep_settings, write_config
from gamrl_ray.sweep.mirroring import Mirroring
from gamrl_ray.sweep.on_ray.capacity import Capacity, gpu_share
from gamrl_ray.sweep.on_ray.cluster import find_cluster, ray_session
from gamrl_ray.sweep.on_ray.executor import Executor
from gamrl_ray.sweep.planning import make_plan, sized_for
from gamrl_ray.sweep.progress import ProgressView
from gamrl_ray.sweep.result import SweepResult
from gamrl_ray.sweep.scheduler import Scheduler
from gamrl_ray.sweep.settings import RESULTS, SweepSettings
from gamrl_ray.sweep.studies import Database, importances
from gamrl_ray.tasks.base import Task
from gamrl_ray.tracking.tracker import Tracker
from gamrl_ray.user_code.fingerprints import plug_in_modules, top_level
from gamrl_ray.user_code.importing import remember_folder


def run_sweep(task: Task, config: str | Path | None = None, **settings: Any) -> SweepResult:
    """Run or carry on a sweep and write its tables. Takes the flags of `gamrl sweep` by name."""
    asked = build(
        SweepSettings, sweep_settings(Path(config), task, settings) if config else settings
    )
    folder = SweepFolder(asked.out or RESULTS / task.name)

    def stored_plan() -> Plan | None:
        return folder.read_plan() if folder.plan_path.exists() else None

    folder.check_is_free()
    mirroring = Mirroring(folder, asked.mirror)
    mirroring.pull()
    if stored := stored_plan():
        task = task.carrying_on(stored.options)
    else:
        remember_folder(folder.path)
    # Bad input is refused before the folder is made. Under the lock, the plan is made for good.
    make_plan(task, asked, stored_plan(), lambda message: None)
    for caution in task.cautions():
        say(f"warning: {caution}")
    address = find_cluster(asked.address)
    tracker = Tracker(folder, asked.wandb_mode, asked.wandb)
    with closing(tracker), folder.locked(), closing(mirroring):
        stored = stored_plan()
        plan = make_plan(task, asked, stored, say)
        scheduler = Scheduler(task, folder, plan, asked.retries, asked.retry_failed, say)
        if stored:
            _begin(plan, scheduler, tracker, mirroring)
        if not stored or not scheduler.is_finished:
            plug_ins = plug_in_modules(
                *(
                    kind
                    for name in filter(task.has_adopted, plan.algorithms)
                    for kind in task.classes_under(name, plan.spaces[name].choices())
                )
            )
            with ray_session(address, top_level([*task.user_modules(), *plug_ins])) as is_joined:
                share = gpu_share(task.gpu_bytes()) * task.uses_gpu
                capacity = Capacity(asked.gpus_per_trial, share, is_joined, asked.nodes)
                if not stored:
                    plan = plan if asked.search_batch else sized_for(plan, capacity.slots())
                    _begin(plan, scheduler, tracker, mirroring)
                say(f"{plan.name} in {folder.path}: {plan.runs} runs, {capacity.slots()} at once")
                with ProgressView(scheduler.ranking) as progress:
                    scheduler.listeners += [progress.note, tracker.record]
                    Executor(scheduler, capacity, asked, tracker.points, plug_ins).run()
        folder.remove_checkpoints()
        ranking = folder.ranking(say)
        errors.print(for_terminal(best_so_far(ranking)))
        write_report(ranking, folder.tables, importances(ranking))
        tracker.finish(importances)
    no_winner = [str(cell) for cell in plan.budgets if ranking.winner(cell) is None]
    return SweepResult(folder.path, ranking.runs(), no_winner)


def _begin(plan: Plan, scheduler: Scheduler, tracker: Tracker, mirroring: Mirroring) -> None:
    folder = scheduler.folder
    folder.write_plan(plan)
    write_config(folder.config_path, scheduler.task, plan)
    scheduler.start(plan)
    scheduler.listeners.append(Database(folder.optuna_path, scheduler.ranking, say).follow)
    tracker.start()
    mirroring.start()
