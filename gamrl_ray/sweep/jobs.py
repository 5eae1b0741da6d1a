"""A unit of a sweep's work, and doing it on a worker."""

from dataclasses import dataclass

import torch

from gamrl_ray.results.records import Record, Setting, Values
from gamrl_ray.runs.executing import Pruned, Watcher, prepare, run_setting
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.storage import Bundle
from gamrl_ray.sweep.pruning import Peers


@dataclass(frozen=True)
class Job:
    """A run, or the preparation that it shares with other runs."""

    # The run's id, or the preparation's key in the cache.
    key: str
    setting: Setting
    # The key of the preparation that a run needs. A preparation itself has none.
    preparation: str | None = None
    # The runs that it is pruned against.
    peers: Peers | None = None


@dataclass(frozen=True)
class Failure:
    traceback: str
    # Bad input fails the same way every time.
    permanent: bool = False
    lost_worker: bool = False


def do_job(
    experiment: Experiment,
    job: Job,
    prepared: Bundle | None,
    device: torch.device,
    watch: Watcher = lambda point: None,
) -> tuple[Record | None, Bundle | None]:
    """A preparation gives its bundle. A run gives its record, and an evaluation run its model."""
    if prepared is None:
        return None, prepare(experiment, job.setting, device)
    curve: list[Values] = []

    def watch_and_prune(point: Values) -> None:
        watch(point)
        curve.append(point)
        if job.peers and job.peers.are_ahead_of(curve):
            raise Pruned

    record, model = run_setting(experiment, job.setting, prepared, device, watch_and_prune, job.key)
    return record, model if job.setting.phase == "eval" else None
