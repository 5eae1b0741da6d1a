"""What a task gives the sweep."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from gamrl_ray.errors import require
from gamrl_ray.options import Space, Tunable, check_options, flag
from gamrl_ray.results.layout import Layout
from gamrl_ray.results.records import Point, Replicate, Setting
from gamrl_ray.storage import Bundle, Json, digest
from gamrl_ray.user_code.algorithms import AlgorithmSpec, resolve
from gamrl_ray.user_code.fingerprints import plug_in_fingerprint

if TYPE_CHECKING:
    import torch

Report = Callable[[Point], None]


@dataclass
class Outcome:
    metrics: Point
    model: Bundle | None = None
    exhibits: list[Json] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Task(ABC):
    """A frozen dataclass whose fields are its command-line arguments."""

    name: ClassVar[str]
    # The default setting of each algorithm.
    ALGORITHMS: ClassVar[Mapping[str, Tunable]]
    algorithm_class: ClassVar[type] = Tunable
    uses_gpu: ClassVar[bool] = True
    # Options that stored sweeps may predate. At their defaults they stay out of the task's id.
    added_options: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        check_options(self)

    @abstractmethod
    def default_sizes(self) -> tuple[int, ...]:
        """The sizes of a sweep. A single run takes the first."""

    @abstractmethod
    def default_algorithms(self) -> tuple[str, ...]:
        """The algorithms of a sweep."""

    def default_algorithm(self) -> str:
        """That of a single run."""
        return self.default_algorithms()[-1]

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def prepare(self, replicate: Replicate, device: "torch.device") -> Bundle:
        """The work that all algorithms share. A sweep does it once and caches it."""

    @abstractmethod
    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Any,
        report: Report,
        device: "torch.device",
    ) -> Outcome:
        """Train one setting. Each point given to `report` has a step and the objective."""

    def check(self, size: int, algorithm: Any) -> None:
        """Refuse a size or an algorithm that cannot work, before anything starts."""

    def cautions(self) -> list[str]:
        """Warnings about the task itself. They are shown before anything starts, and recorded."""
        return []

    def variants(self) -> tuple[str, ...]:
        """Versions of the problem, such as motifs, that a sweep averages over."""
        return ("",)

    def algorithms(self) -> Mapping[str, Tunable]:
        return self.ALGORITHMS

    def algorithm(self, name: str) -> Tunable:
        """The default setting of one of the task's algorithms, or of one that it has adopted."""
        return self._adopted.get(name) or resolve(name, self.algorithms())[1]

    @cached_property
    def _adopted(self) -> dict[str, Tunable]:
        return {}

    def adopt(self, spec: AlgorithmSpec) -> str:
        """Carry an algorithm along, so that workers have it too. Returns its name."""
        name, self._adopted[name] = resolve(spec, self.algorithms())
        return name

    def has_adopted(self, name: str) -> bool:
        return name in self._adopted

    def space(self, algorithm: str) -> Space:
        return self.algorithm(algorithm).space()

    def settings(self) -> Json:
        """The options that a search may vary, with the values that they have here."""
        return {x.name: getattr(self, x.name) for x in fields(self) if x.metadata.get("tunes")}

    def derived_settings(self) -> list[str]:
        """Those whose value follows another's, unless it is given."""
        return []

    def prior_settings(self) -> list[str]:
        return [each.name for each in fields(self) if each.metadata.get("tunes") == "prior"]

    def with_settings(self, params: Json) -> Self:
        """A copy with those of `params` that are its own. It keeps the id, and what it has read."""
        own = {name: params[name] for name in self.settings() if name in params}
        if not own:
            return self
        changed = copy.copy(self)
        vars(changed).update(own, id=self.id)
        changed.__post_init__()
        return changed

    def share_of(self, algorithm: str, params: Json) -> Json:
        """Those that are the task's. A name that the algorithm has too is the algorithm's."""
        names = self.settings().keys() - vars(self.algorithm(algorithm)).keys()
        return {name: value for name, value in params.items() if name in names}

    def replicate_of(self, setting: Setting) -> Replicate:
        """Runs share a preparation unless their settings change the prior."""
        own, given = self.settings(), self.share_of(setting.algorithm, setting.params)
        names = sorted(given.keys() & self.prior_settings())
        prior = tuple((name, given[name]) for name in names if given[name] != own[name])
        return replace(setting.replicate, prior=prior)

    def classes(self, *algorithms: str) -> list[type]:
        """Those whose code the preparation runs, and these algorithms. Any may be the user's."""
        return [type(self), *(type(self.algorithm(name)) for name in algorithms)]

    def classes_under(self, algorithm: str, settings: Iterable[Json]) -> list[type]:
        """Also those that any of these settings name, such as another network."""
        tasks = [self, *(self.with_settings(self.share_of(algorithm, x)) for x in settings)]
        return list(dict.fromkeys(kind for task in tasks for kind in task.classes(algorithm)))

    def fingerprint(self, algorithm: str, settings: Iterable[Json] = ()) -> str | None:
        return plug_in_fingerprint(*self.classes_under(algorithm, settings))

    def identity(self) -> Json:
        """Everything that results depend on: contents and fingerprints, not paths and names."""
        return {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if each.name not in self.added_options or getattr(self, each.name) != each.default
        }

    def carrying_on(self, options: Json) -> Self:
        """For a folder that was made with this `identity`, when a default was another."""
        return self

    def describe(self, name: str) -> str:
        """What to call an entry of `identity` in a message."""
        hashed = {"file": "the data", "files": "the data", "code": "your code"}
        return f"the hash of {hashed[name]}" if name in hashed else flag(name)

    def user_modules(self) -> list[ModuleType]:
        """The user's own code, which workers may be unable to import."""
        return []

    def shipped_files(self) -> dict[str, list[Path]]:
        """By a key of their content. A worker that lacks them gets them in `shipped_folder`."""
        return {}

    def gpu_bytes(self) -> int:
        """What a trial needs, where that is enough to decide its share of a GPU."""
        return 0

    @cached_property
    def id(self) -> str:
        return digest([self.name, self.identity()])

    def configured(self, algorithm: str, size: int, params: Json) -> Tunable:
        """The algorithm's defaults with `params` in their place, checked against this task."""
        default, settings = self.algorithm(algorithm), self.settings()
        base = self.algorithm_class
        require(
            isinstance(default, base),
            f"{algorithm} does not suit {self.name}, which needs a subclass of {base.__name__}",
        )
        known = [*vars(default), *settings]
        for name in params:
            require(
                name in known, f"{algorithm} has no setting {flag(name)}: it has {', '.join(known)}"
            )
        require(size >= 1, f"a size must be at least 1, not {size}")
        config = replace(default, **{k: v for k, v in params.items() if k in vars(default)})
        self.with_settings(self.share_of(algorithm, params)).check(size, config)
        return config


def exhibit(
    title: str, columns: list[str], rows: list[list[Any]], is_shareable: bool = False
) -> Json:
    """Only a table that can hold nothing of the user's data is shareable, and goes to W&B."""
    return {"title": title, "columns": columns, "rows": rows, "is_shareable": is_shareable}
