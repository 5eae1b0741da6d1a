"""Hyperparameter sweeps for samplers of sequence energy-based models.

These names are the public API. Each is imported on first use, so that the command line starts fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gamrl_ray.contracts import check
    from gamrl_ray.errors import UserError
    from gamrl_ray.features.calls import batched
    from gamrl_ray.models.model import Scores
    from gamrl_ray.models.network import Network
    from gamrl_ray.models.sampler import Sampler
    from gamrl_ray.options import Choice, LogRange, Range, Tunable, option
    from gamrl_ray.results.layout import Layout, Panel, Quantity
    from gamrl_ray.runs.loading import load_run
    from gamrl_ray.runs.trained import Run, train
    from gamrl_ray.sequences.batch import Batch
    from gamrl_ray.sequences.vocabulary import Vocabulary
    from gamrl_ray.storage import Bundle
    from gamrl_ray.sweep.driver import run_sweep
    from gamrl_ray.sweep.result import SweepResult
    from gamrl_ray.tasks.base import Outcome, Task
    from gamrl_ray.tasks.bleu.task import BleuTask
    from gamrl_ray.tasks.custom import EnergyTask
    from gamrl_ray.tasks.data import DataTask
    from gamrl_ray.tasks.lm.task import LmTask
    from gamrl_ray.tasks.matching.task import MatchingTask
    from gamrl_ray.tasks.mdp.task import MdpTask
    from gamrl_ray.tasks.motif.task import MotifTask
    from gamrl_ray.tasks.table import TableTask
    from gamrl_ray.training.loss import LossState, Minibatch
    from gamrl_ray.training.off_policy import OffPolicy
    from gamrl_ray.training.on_policy import OnPolicy
    from gamrl_ray.training.rejection import Rejection

_MODULES = {
    "Batch": "sequences.batch",
    "BleuTask": "tasks.bleu.task",
    "Bundle": "storage",
    "Choice": "options",
    "DataTask": "tasks.data",
    "EnergyTask": "tasks.custom",
    "Layout": "results.layout",
    "LmTask": "tasks.lm.task",
    "LogRange": "options",
    "LossState": "training.loss",
    "MatchingTask": "tasks.matching.task",
    "MdpTask": "tasks.mdp.task",
    "Minibatch": "training.loss",
    "MotifTask": "tasks.motif.task",
    "Network": "models.network",
    "OffPolicy": "training.off_policy",
    "OnPolicy": "training.on_policy",
    "Outcome": "tasks.base",
    "Panel": "results.layout",
    "Quantity": "results.layout",
    "Range": "options",
    "Rejection": "training.rejection",
    "Run": "runs.trained",
    "Sampler": "models.sampler",
    "Scores": "models.model",
    "SweepResult": "sweep.result",
    "TableTask": "tasks.table",
    "Task": "tasks.base",
    "Tunable": "options",
    "UserError": "errors",
    "Vocabulary": "sequences.vocabulary",
    "batched": "features.calls",
    "check": "contracts",
    "load_run": "runs.loading",
    "option": "options",
    "run_sweep": "sweep.driver",
    "train": "runs.trained",
}
__all__ = [
    "Batch",
    "BleuTask",
    "Bundle",
    "Choice",
    "DataTask",
    "EnergyTask",
    "Layout",
    "LmTask",
    "LogRange",
    "LossState",
    "MatchingTask",
    "MdpTask",
    "Minibatch",
    "MotifTask",
    "Network",
    "OffPolicy",
    "OnPolicy",
    "Outcome",
    "Panel",
    "Quantity",
    "Range",
    "Rejection",
    "Run",
    "Sampler",
    "Scores",
    "SweepResult",
    "TableTask",
    "Task",
    "Tunable",
    "UserError",
    "Vocabulary",
    "batched",
    "check",
    "load_run",
    "option",
    "run_sweep",
    "train",
]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
