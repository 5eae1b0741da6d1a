"""Import paths of release 1.0, which keep working."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# By old module, those that now have its names.
MOVED = {
    "algorithms.base": "training.off_policy training.loss",
    "algorithms.problem": "training.problem training.schedule",
    "algorithms.training": "training.loop",
    "energy.features": "features.specs",
    "energy.pool": "inference.pool",
    "energy.reference": "inference.reference",
    "folder": "results.folder",
    "layout": "results.layout",
    "models.descent": "models.optimiser",
    "plan": "results.plan",
    "records": "results.records",
    "tasks.assessment": "evaluation.metrics",
    "tasks.matching": "tasks.matching.task tasks.matching.layout evaluation.description",
    "tasks.motif": "tasks.motif.task",
    "tasks.running": "runs.executing",
    "tasks.stored_energy": "evaluation.stored",
    "trained": "runs.trained runs.loading",
}
RENAMED = {"Study": "Evaluation", "Descent": "Optimiser"}


def lookup(old: str, name: str) -> Any:
    """Also for the two modules that have become packages."""
    is_special = name.startswith("__") or name in ("task", "presets", "gam_recipe")
    for place in () if is_special else MOVED[old.removeprefix("gamrl_ray.")].split():
        if found := getattr(import_module(f"gamrl_ray.{place}"), RENAMED.get(name, name), None):
            return found
    raise AttributeError(f"module {old!r} has no attribute {name!r}")


class _Finder:
    """Comes last, so it is only asked for modules that are gone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        is_moved = name.startswith("gamrl_ray.") and name.removeprefix("gamrl_ray.") in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual empty one will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: lookup(module.__name__, name)


def install() -> None:
    sys.meta_path.append(_Finder())
