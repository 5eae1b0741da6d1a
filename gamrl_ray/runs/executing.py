"""Running one setting of any task, to a record."""

import functools
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from gamrl_ray import progress
from gamrl_ray.checkpoints import SECONDS
from gamrl_ray.errors import DivergedError, require
from gamrl_ray.features.calls import remembering_calls
from gamrl_ray.models.devices import choose_device, run_conditions
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.records import Point, Record, Replicate, Setting, finite
from gamrl_ray.runs.folder import RunFolder
from gamrl_ray.runs.unfinished import Unfinished
from gamrl_ray.storage import Bundle, Json, is_ours, read_json
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.algorithms import AlgorithmSpec
from gamrl_ray.user_code.trust import Trust

Watcher = Callable[[dict[str, float | None]], None]


class Pruned(Exception):
    """Raised by a watcher to stop a hopeless run."""


@functools.cache
def _software() -> Json:
    versions = {"python": platform.python_version()}
    for package in ("gamrl-ray", "torch", "numpy", "scipy", "ray", "optuna"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    checkout, commit = Path(__file__).parents[2], None
    if (checkout / ".git").exists():
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
        try:
            commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        except OSError:
            commit = None
    return {"versions": versions, "commit": commit}


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _provenance(device: torch.device) -> Json:
    return _software() | {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "host": platform.node(),
        "peak_memory_mb": round(_peak_bytes() / 2**20),
    }


def prepare(task: Task, replicate: Replicate, device: torch.device) -> Bundle:
    started = time.perf_counter()
    with remembering_calls():
        prepared = task.with_settings(dict(replicate.prior)).prepare(replicate, device)
    prepared.info["prepare_seconds"] = time.perf_counter() - started
    return prepared


def run_setting(
    task: Task, setting: Setting, prepared: Bundle, device: torch.device, watch: Watcher
) -> tuple[Record, Bundle | None]:
    record, model = Record(setting.run_id(task.id), setting, "ok"), None
    algorithm = task.configured(setting.algorithm, setting.size, setting.params)

    def report(point: Point) -> None:
        record.curve.append(finite(point))
        watch(record.curve[-1])

    started = time.perf_counter()
    try:
        own = task.with_settings(task.share_of(setting.algorithm, setting.params))
        with remembering_calls():
            outcome = own.run(prepared, task.replicate_of(setting), algorithm, report, device)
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
    record.provenance = _provenance(device) | {"prepare_seconds": prepared.info["prepare_seconds"]}
    return record, model


def run_alone(
    task: Task,
    out: str | Path | None = None,
    *,
    size: int | None = None,
    algorithm: AlgorithmSpec | None = None,
    seed: int = 0,
    from_sweep: str | Path | None = None,
    trust: Collection[str] = (),
    device: str = "auto",
    threads: int = 1,
    watch: Watcher = lambda point: None,
    checkpoint_seconds: float = SECONDS,
    **params: Any,
) -> tuple[Record, Bundle | None]:
    """One run without Ray, the same as a sweep's evaluation run of that setting."""
    folder = None if out is None else RunFolder(out)
    if from_sweep is not None:
        task = task.carrying_on(SweepFolder(from_sweep).read_plan().options)
    elif folder and is_ours(folder.result_path):
        task = task.carrying_on(read_json(folder.result_path).get("options") or {})
    name, variants = task.adopt(algorithm) if algorithm else None, task.variants()
    if from_sweep is not None:
        cell, best = SweepFolder(from_sweep).ranking(lambda message: None).best_cell(size, name)
        inherited = {k: v for k, v in best.params.items() if k not in params}
        Trust(trust).admit_settings([*inherited.values(), *[cell.algorithm] * (algorithm is None)])
        size, name, params, variants = cell.size, cell.algorithm, best.params | params, variants[:1]
    size = task.default_sizes()[0] if size is None else size
    name = name or task.adopt(task.default_algorithm())
    config = task.configured(name, size, params)
    require(len(variants) == 1, f"a single run takes one of {', '.join(variants)}; sweep several")
    setting = Setting(size, name, seed, asdict(config) | params, variants[0])
    setting = replace(setting, code=task.fingerprint(name, [params]))
    chosen = choose_device(device)
    unfinished = Unfinished(
        folder.path if folder else None, setting.run_id(task.id), checkpoint_seconds
    )
    with folder.claimed(task, setting) if folder else nullcontext():
        with run_conditions(threads), remembering_calls(), progress.showing():
            replicate = task.replicate_of(setting)
            prepared = unfinished.prepared(lambda: prepare(task, replicate, chosen))
            with unfinished.checkpointing("policy"):
                record, model = run_setting(task, setting, prepared, chosen, watch)
        if folder:
            folder.write(task, record, model)
            unfinished.remove()
    return record, model
