"""Hyperparameter sweeps for samplers of sequence energy-based models.

These names are the public API. Each is imported on first use, so that the command line starts fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gamrl_ray import compat

if TYPE_CHECKING:
    from gamrl_ray.errors import UserError
    from gamrl_ray.models.sampler import Sampler
    from gamrl_ray.runs.trained import Run, load_run, train
    from gamrl_ray.sequences.batch import Batch
    from gamrl_ray.sequences.vocabulary import Vocabulary
    from gamrl_ray.sweep.driver import SweepResult, run_sweep
    from gamrl_ray.tasks.bleu.task import BleuTask
    from gamrl_ray.tasks.custom import EnergyTask
    from gamrl_ray.tasks.data import DataTask
    from gamrl_ray.tasks.mdp.task import MdpTask
    from gamrl_ray.tasks.motif.task import MotifTask

_MODULES = {
    "Batch": "sequences.batch",
    "BleuTask": "tasks.bleu.task",
    "DataTask": "tasks.data",
    "EnergyTask": "tasks.custom",
    "MdpTask": "tasks.mdp.task",
    "MotifTask": "tasks.motif.task",
    "Run": "runs.trained",
    "Sampler": "models.sampler",
    "SweepResult": "sweep.driver",
    "UserError": "errors",
    "Vocabulary": "sequences.vocabulary",
    "load_run": "runs.trained",
    "run_sweep": "sweep.driver",
    "train": "runs.trained",
}
__all__ = [
    "Batch", "BleuTask", "DataTask", "EnergyTask", "MdpTask", "MotifTask", "Run", "Sampler",
    "SweepResult", "UserError", "Vocabulary", "load_run", "run_sweep", "train",
]  # fmt: skip


compat.install()


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
