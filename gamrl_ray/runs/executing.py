"""Running one setting of any task, to a record."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from gamrl_ray.checkpoints import earlier_cpu_seconds
from gamrl_ray.errors import DivergedError
from gamrl_ray.features.calls import remembering_calls
from gamrl_ray.results.records import Point, Record, Replicate, Setting, Values, finite
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.runs.provenance import provenance
from gamrl_ray.storage import Bundle
from gamrl_ray.tasks.base import Task

Watcher = Callable[[Values], None]


class Pruned(Exception):
    """Raised by a watcher to stop a hopeless run."""


def _resolved(experiment: Experiment, setting: Setting) -> tuple[Experiment, Task, Replicate]:
    own = experiment.at(setting.axes, setting.algorithm)
    task = own.task_for(setting.algorithm, setting.params)
    # Where the variants lie along an axis, each cell's task has a single one.
    return own, task, replace(setting.replicate, variant=setting.variant or task.variants()[0])


def prepare(experiment: Experiment, setting: Setting, device: torch.device) -> Bundle:
    """What this run shares with the others of its size and seed."""
    started, (_, task, replicate) = time.perf_counter(), _resolved(experiment, setting)
    with remembering_calls():
        prepared = task.prepare(replicate, device)
    prepared.info["prepare_seconds"] = time.perf_counter() - started
    return prepared


def run_setting(
    experiment: Experiment,
    setting: Setting,
    prepared: Bundle,
    device: torch.device,
    watch: Watcher = lambda point: None,
    run_id: str = "",
) -> tuple[Record, Bundle | None]:
    own, task, replicate = _resolved(experiment, setting)
    algorithm = own.configured(setting.algorithm, setting.size, setting.params)
    record, model = Record(run_id or setting.run_id(own.task.id), setting, "ok"), None
    record.aims_at_target = getattr(algorithm, "aims_at_target", False)

    def report(point: Point) -> None:
        record.curve.append(finite(point))
        watch(record.curve[-1])

    started, cpu_clock = time.perf_counter(), time.process_time()
    try:
        with remembering_calls():
            outcome = task.run(prepared, replicate, algorithm, report, device)
        record.metrics, model = finite(outcome.metrics), outcome.model
        record.exhibits, record.warnings = outcome.exhibits, task.cautions() + outcome.warnings
        objective = task.layout().objective
        if record.metrics[objective.metric] is None:
            raise DivergedError(f"{objective.label} is not finite")
    except Pruned:
        record.status = "pruned"
    except DivergedError as error:
        record.status, record.error, model = "diverged", str(error), None
    record.seconds = time.perf_counter() - started
    record.cpu_seconds = earlier_cpu_seconds() + time.process_time() - cpu_clock
    record.provenance = provenance(device) | {"prepare_seconds": prepared.info["prepare_seconds"]}
    return record, model
