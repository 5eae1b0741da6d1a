"""One run without Ray, which gives what a sweep's evaluation run of that setting gives."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gamrl_ray import progress
from gamrl_ray.checkpoints import SECONDS
from gamrl_ray.errors import require
from gamrl_ray.features.calls import remembering_calls
from gamrl_ray.models.devices import choose_device, run_conditions
from gamrl_ray.results.cells import ALGORITHM, SIZE
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.runs.executing import Watcher, prepare, run_setting
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.runs.folder import RunFolder
from gamrl_ray.runs.unfinished import Unfinished
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.algorithms import AlgorithmSpec
from gamrl_ray.user_code.fingerprints import plug_in_fingerprint
from gamrl_ray.user_code.trust import Trust


def run_alone(
    task: Task,
    out: str | Path | None = None,
    *,
    size: int | None = None,
    algorithm: AlgorithmSpec | None = None,
    seed: int = 0,
    from_sweep: str | Path | None = None,
    cell: Mapping[str, Any] | None = None,
    trust: Collection[str] = (),
    device: str = "auto",
    threads: int = 1,
    watch: Watcher = lambda point: None,
    checkpoint_seconds: float = SECONDS,
    **params: Any,
) -> tuple[Record, Bundle | None]:
    """`cell` chooses among the winners of `from_sweep`, by the axes of its grid."""
    experiment, size = Experiment(task), params.pop(task.size_name, size)
    name, variants, task_id = (
        experiment.adopt(algorithm) if algorithm else None,
        task.variants(),
        "",
    )
    if from_sweep is not None:
        ranking = SweepFolder(from_sweep).ranking(lambda message: None)
        best, winner = ranking.best_cells({SIZE: size, ALGORITHM: name, **(cell or {})})[0]
        inherited = [value for key, value in winner.params.items() if key not in params]
        Trust(trust).admit_settings([*inherited, *[best.algorithm] * (algorithm is None)])
        Trust(trust).admit_options({axis: [str(value)] for axis, value in best.options.items()})
        size, name, params = best.size, best.algorithm, winner.params | params
        experiment, space = experiment.at(best.options, name), ranking.plan.space(best)
        variants = experiment.task.variants()[:1]
        if not experiment.changes_from(space.options or ranking.plan.options):
            task_id = space.task_id or ranking.plan.task_id
    require(len(variants) == 1, f"a single run takes one of {', '.join(variants)}; sweep several")
    setting = _setting(experiment, size, name, seed, params, variants[0])
    run_id, chosen = setting.run_id(task_id or experiment.task.id), choose_device(device)

    folder = None if out is None else RunFolder(out)
    unfinished = Unfinished(folder.path if folder else None, run_id, checkpoint_seconds)
    with folder.claimed(experiment, setting) if folder else nullcontext():
        with run_conditions(threads), remembering_calls(), progress.showing():
            prepared = unfinished.prepared(lambda: prepare(experiment, setting, chosen))
            with unfinished.checkpointing("policy"):
                record, model = run_setting(experiment, setting, prepared, chosen, watch, run_id)
        if folder:
            folder.write(experiment.task, record, model)
            unfinished.remove()
    return record, model


def _setting(
    experiment: Experiment,
    size: int | None,
    name: str | None,
    seed: int,
    params: Json,
    variant: str,
) -> Setting:
    size = experiment.task.default_sizes()[0] if size is None else size
    name = name or experiment.task.default_algorithm()
    config = experiment.configured(name, size, params)
    code = plug_in_fingerprint(*experiment.classes(name, [params]))
    return Setting(size, name, seed, asdict(config) | params, variant, code=code)
