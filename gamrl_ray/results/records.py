"""A run's setting and its record: the truth that searches, tables and W&B are derived from."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from gamrl_ray.results.cells import ALGORITHM, SIZE, Cell
from gamrl_ray.storage import Json, digest, read_json, validated, write_json

# Raise this when a change to the code alters results, and list the change in docs/formats.md.
RESULTS_VERSION = 3
# The first entry of every id's hash. Stored runs rely on it.
ID_SCHEME = 1
CPU_SECONDS = "cpu_seconds"
Phase = Literal["search", "eval"]
Status = Literal["ok", "pruned", "diverged", "failed"]
Point = dict[str, float]
# As stored, with None for what is not finite.
Values = dict[str, int | float | None]


@dataclass(frozen=True)
class Replicate:
    """What all algorithms share: the data, the prior and λ of one size and seed."""

    size: int
    seed: int
    variant: str = ""
    phase: Phase = "eval"
    # Settings that change the prior, where they are not the task's own.
    prior: tuple[tuple[str, Any], ...] = ()

    def key(self, preparation_id: str) -> str:
        own = self.size, self.seed, self.variant, self.phase, *self.prior
        return digest([ID_SCHEME, preparation_id, *own])


@dataclass(frozen=True)
class Setting:
    size: int
    algorithm: str
    seed: int
    params: Json
    variant: str = ""
    phase: Phase = "eval"
    # In the search, the trial's number within its cell.
    proposal: int | None = None
    # A fingerprint of the user's algorithm, network or task, if the run has any.
    code: str | None = None

    # Its cell's values on the axes that --grid added.
    axes: Json = field(default_factory=dict)

    def to_json(self) -> Json:
        return {k: v for k, v in asdict(self).items() if v or k not in ("code", "axes")}

    @property
    def cell(self) -> Cell:
        return Cell({SIZE: self.size, ALGORITHM: self.algorithm} | self.axes)

    @property
    def replicate(self) -> Replicate:
        return Replicate(self.size, self.seed, self.variant, self.phase)

    def run_id(self, task_id: str) -> str:
        return digest([ID_SCHEME, task_id, self.to_json()])


@dataclass
class Record:
    run_id: str
    setting: Setting
    status: Status
    seconds: float = 0.0
    metrics: Values = field(default_factory=dict)
    curve: list[Values] = field(default_factory=list)
    # The stored name of its `example_table`s.
    exhibits: list[Json] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    provenance: Json = field(default_factory=dict)
    results_version: int = RESULTS_VERSION

    # False where the algorithm maximises a reward, so that its policy is no proposal for p.
    aims_at_target: bool = False
    # Of all the attempts that its last checkpoint came from.
    cpu_seconds: float = 0.0

    def figure(self, name: str) -> float | None:
        return self.cpu_seconds if name == CPU_SECONDS else self.metrics.get(name)

    def to_json(self) -> Json:
        return vars(self) | {"setting": self.setting.to_json()}

    @classmethod
    def from_json(cls, stored: Json, source: object) -> "Record":
        return validated(cls, stored, source)

    def to_result(self) -> Json:
        """For result.json: the record, with its metrics and main settings at the top level too."""
        setting = self.setting
        headline = {"size": setting.size, "algorithm": setting.algorithm, "seed": setting.seed}
        return headline | {"lr": setting.params["lr"]} | self.metrics | self.to_json()

    def write(self, path: Path) -> None:
        write_json(path, self.to_json())

    @classmethod
    def read(cls, path: Path) -> "Record":
        """From a record's file, or from result.json."""
        return cls.from_json(read_json(path), path)

    @property
    def reason(self) -> str:
        """The last line of the error."""
        return (self.error or "").strip().rpartition("\n")[2]


def finite(values: Point) -> Values:
    """JSON has no infinity, and no table should."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


# The titles of two tables that the report looks for.
FRONTIER, CONTINUATIONS = "The optimal frontier", "Samples after the first prompts"


def example_table(
    title: str, columns: list[str], rows: list[list[Any]], is_shareable: bool = False
) -> Json:
    """Only a table that can hold nothing of the user's data is shareable, and goes to W&B."""
    return {"title": title, "columns": columns, "rows": rows, "is_shareable": is_shareable}
