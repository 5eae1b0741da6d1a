"""What a task says: its options, how to prepare and run it, and which figures it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from gamrl_ray.options import Space, Tunable, check_options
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
    # Small tables that illustrate the run, from `example_table`.
    exhibits: list[Json] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Needs:
    """What a worker must have in order to run a task."""

    # The user's own code, which a worker may be unable to import.
    modules: list[ModuleType] = field(default_factory=list)
    # By a key of their content. A worker that lacks them gets them in `shipped_folder`.
    files: dict[str, list[Path]] = field(default_factory=dict)
    # Of a GPU's memory, where that is enough to decide a trial's share.
    gpu_bytes: int = 0


@dataclass(frozen=True)
class Task(ABC):
    """A frozen dataclass whose fields are its command-line arguments."""

    name: ClassVar[str]
    # What a size counts. It is the name of an axis, and of a flag beside --size.
    size_name: ClassVar[str] = "size"
    # The default setting of each algorithm, and the class that any other must have.
    ALGORITHMS: ClassVar[Mapping[str, Tunable]]
    algorithm_class: ClassVar[type] = Tunable
    uses_gpu: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_options(self)

    @abstractmethod
    def prepare(self, replicate: Replicate, device: "torch.device") -> Bundle:
        """The prior and the target, which all algorithms share. A sweep caches them."""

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

    @abstractmethod
    def layout(self) -> Layout:
        """Which of its figures is the objective, and which go into tables."""

    @abstractmethod
    def default_sizes(self) -> tuple[int, ...]:
        """The sizes of a sweep. A single run takes the first."""

    @abstractmethod
    def default_algorithms(self) -> tuple[str, ...]:
        """The algorithms of a sweep."""

    def default_algorithm(self) -> str:
        """That of a single run."""
        return self.default_algorithms()[-1]

    def algorithms(self) -> Mapping[str, Tunable]:
        """`ALGORITHMS`, with defaults that suit the task's options."""
        return self.ALGORITHMS

    def space(self, algorithm: Tunable) -> Space:
        return algorithm.space()

    def settings(self, derived: bool = True) -> Json:
        """The values of the options that a search may vary.

        Without `derived`, those that only follow from another option are left out.
        """
        return {x.name: getattr(self, x.name) for x in fields(self) if x.metadata.get("tunes")}

    def variants(self) -> tuple[str, ...]:
        """Versions of the problem, such as motifs, that a sweep averages over."""
        return ("",)

    def check(self, size: int, algorithm: Any) -> None:
        """Refuse a size or an algorithm that cannot work, before anything starts."""

    def cautions(self) -> list[str]:
        """Warnings about the task itself. They are shown before anything starts, and recorded."""
        return []

    def needs(self) -> Needs:
        return Needs()

    def identity(self) -> Json:
        """Everything that results depend on: contents and fingerprints, not paths and names."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def id(self) -> str:
        return digest([self.name, self.identity()])
