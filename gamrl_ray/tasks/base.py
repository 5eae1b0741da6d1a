"""What a task gives the sweep."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from gamrl_ray.errors import require
from gamrl_ray.options import Space, Tunable, check_options, flag
from gamrl_ray.results.layout import Layout
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.storage import Bundle, Json, digest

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
        """The algorithms of a sweep. A single run takes the last."""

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

    def space(self, algorithm: str) -> Space:
        return self.algorithms()[algorithm].space()

    def identity(self) -> Json:
        """Everything that results depend on: contents and fingerprints, not paths and names."""
        return {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if each.name not in self.added_options or getattr(self, each.name) != each.default
        }

    def describe(self, name: str) -> str:
        """What to call an entry of `identity` in a message."""
        hashed = {"file": "the data", "files": "the data", "code": "your code"}
        return f"the hash of {hashed[name]}" if name in hashed else flag(name)

    def user_modules(self) -> list[ModuleType]:
        """The user's own code, which workers may be unable to import."""
        return []

    @cached_property
    def id(self) -> str:
        return digest([self.name, self.identity()])

    def configured(self, algorithm: str, size: int, params: Json) -> Tunable:
        """The algorithm's defaults with `params` in their place, checked against this task."""
        known = self.algorithms()
        require(
            algorithm in known,
            f"unknown algorithm {algorithm!r}: {self.name} has {', '.join(known)}",
        )
        for name in params:
            require(name in vars(known[algorithm]), f"{algorithm} has no setting {flag(name)}")
        require(size >= 1, f"a size must be at least 1, not {size}")
        config = replace(known[algorithm], **params)
        self.check(size, config)
        return config


def exhibit(title: str, columns: list[str], rows: list[list[Any]]) -> Json:
    return {"title": title, "columns": columns, "rows": rows}
