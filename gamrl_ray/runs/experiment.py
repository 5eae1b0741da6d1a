"""A task and the algorithms that run on it: from a setting's plain values to what executes it."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, replace
from typing import Any

from gamrl_ray.errors import require
from gamrl_ray.options import Tunable, flag
from gamrl_ray.storage import Json, digest
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.algorithms import AlgorithmSpec, resolve
from gamrl_ray.user_code.fingerprints import plug_in_fingerprint

# What to call those entries of a task's identity that are hashes.
HASHED = {"file": "the data", "files": "the data", "code": "your code"}


class Experiment:
    """Workers get it whole, since they may be unable to read its files or import its code."""

    def __init__(self, task: Task, specs: dict[str, AlgorithmSpec] | None = None) -> None:
        self.task, self._specs = task, {} if specs is None else specs
        self._algorithms: dict[str, Tunable] = {}
        self._by_axes: dict[str, Experiment] = {}

    def adopt(self, spec: AlgorithmSpec) -> str:
        """Take on an algorithm, given by name, class or instance. Returns its name."""
        name, self._algorithms[name] = resolve(spec, self.task.algorithms())
        if not isinstance(spec, str):
            self._specs[name] = spec
        return name

    def algorithm(self, name: str) -> Tunable:
        """Its default setting."""
        if name not in self._algorithms:
            self._algorithms[name] = resolve(self._specs.get(name, name), self.task.algorithms())[1]
        return self._algorithms[name]

    def at(self, axes: Mapping[str, Any], algorithm: str) -> "Experiment":
        """With a cell's values in place of the task's options."""
        if not (options := self._of_task(algorithm, axes, self.options)):
            return self
        if (key := digest(options)) not in self._by_axes:
            self._by_axes[key] = Experiment(replace(self.task, **options), self._specs)
        return self._by_axes[key]

    @property
    def options(self) -> list[str]:
        """The names of the task's flags."""
        return [each.name for each in fields(self.task) if "help" in each.metadata]

    def tuning(self, stage: str) -> list[str]:
        """The task's searchable options that change the "prior", or only "training"."""
        return [each.name for each in fields(self.task) if each.metadata.get("tunes") == stage]

    def _of_task(self, algorithm: str, values: Mapping[str, Any], names: Iterable[str]) -> Json:
        """A name that both the task and the algorithm have is the algorithm's."""
        own = set(names) - vars(self.algorithm(algorithm)).keys()
        return {name: value for name, value in values.items() if name in own}

    def task_for(self, algorithm: str, params: Json) -> Task:
        """With a trial's values of the task's searchable options."""
        return with_settings(self.task, self._of_task(algorithm, params, self.task.settings()))

    def configured(self, algorithm: str, size: int, params: Json) -> Tunable:
        """The algorithm's defaults with `params` in their place, checked against the task."""
        default, task = self.algorithm(algorithm), self.task
        require(
            isinstance(default, task.algorithm_class),
            f"{algorithm} does not suit {task.name}, which needs a subclass of "
            f"{task.algorithm_class.__name__}",
        )
        known = [*vars(default), *task.settings()]
        for name in params:
            require(
                name in known, f"{algorithm} has no setting {flag(name)}: it has {', '.join(known)}"
            )
        require(size >= 1, f"a size must be at least 1, not {size}")
        config = replace(default, **{k: v for k, v in params.items() if k in vars(default)})
        self.task_for(algorithm, params).check(size, config)
        return config

    def classes(self, algorithm: str, settings: Iterable[Json] = ()) -> list[type]:
        """Those whose code runs under any of these settings. Any may be the user's."""
        own = [type(self.task), type(self.algorithm(algorithm))]
        tasks = [self.task, *(self.task_for(algorithm, params) for params in settings)]
        networks = [task.network_class() for task in tasks if hasattr(task, "network_class")]
        return list(dict.fromkeys(own + networks))

    def preparation_id(self, algorithm: str, settings: Iterable[Json]) -> str:
        """Cells that differ only in how they train have the same one, and so share a prior."""
        apart, identity = self.tuning("training"), self.task.identity()
        kinds = [x for x in self.classes(algorithm, settings) if not issubclass(x, Tunable)]
        options = {name: value for name, value in identity.items() if name not in apart}
        return digest([self.task.name, options, plug_in_fingerprint(*kinds)])

    def changes_from(self, stored: Json) -> dict[str, tuple[object, object]]:
        """The options that differ from a stored identity's, each with its old and new value.

        An option that did not exist then counts as having had its default.
        """
        defaults = {x.name: x.default for x in fields(self.task) if x.default is not MISSING}
        now = self.task.identity()
        before = {name: defaults[name] for name in now.keys() & defaults.keys()} | stored
        before, now = json.loads(json.dumps([before, now], default=str))
        pairs = {name: (before.get(name), now.get(name)) for name in before | now}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def with_settings(task: Task, settings: Mapping[str, Any]) -> Task:
    """Unlike `dataclasses.replace`, this keeps what the task has read from its files.

    A searchable option changes none of that, and a worker could not read them again.
    """
    if not settings:
        return task
    changed = copy.copy(task)
    vars(changed).update(settings)
    changed.__post_init__()
    return changed


def describe(option: str) -> str:
    """What to call an entry of a task's identity in a message."""
    return f"the hash of {HASHED[option]}" if option in HASHED else flag(option)
