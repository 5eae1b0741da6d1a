"""Settings that a user can give and a search can vary."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from gamrl_ray.errors import require

Config = TypeVar("Config")


def option(
    default: Any,
    summary: str,
    *,
    least: float | None = None,
    most: float | None = None,
    positional: bool = False,
) -> Any:
    """A dataclass field that is also a command-line argument."""
    metadata = {"help": summary, "least": least, "most": most, "positional": positional}
    return field(default=default, metadata=metadata)


def argument(summary: str) -> Any:
    """A required field that is also a positional command-line argument."""
    return option(MISSING, summary, positional=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_options(config: Any) -> None:
    """Hold values from Python to the same choices and minimums as those from the command line.

    A repeatable option becomes a tuple without repeats, whether it was a list or a single value.
    """
    hints = get_type_hints(type(config))
    for each in fields(config):
        value, least = getattr(config, each.name), each.metadata.get("least")
        if get_origin(hints[each.name]) is tuple:
            value = tuple([value] if isinstance(value, str | int | Path) else value)
            if get_args(hints[each.name])[0] is not Path:
                value = tuple(dict.fromkeys(value))
            object.__setattr__(config, each.name, value)
        if get_origin(hints[each.name]) is Literal:
            choices = get_args(hints[each.name])
            require(
                value in choices,
                f"{flag(each.name)} must be one of {', '.join(choices)}, not {value!r}",
            )
        if least is not None and value is not None:
            for number in value if isinstance(value, tuple | list) else [value]:
                require(
                    hasattr(number, "__float__") and least <= number < math.inf,
                    f"{flag(each.name)} must be a number of at least {least}, not {number!r}",
                )
                most = each.metadata.get("most") or math.inf
                require(number <= most, f"{flag(each.name)} {number} is past the limit of {most:,}")


def build(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    """A dataclass from keywords, with one line for one that it does not have."""
    known = [each.name for each in fields(kind)]  # type: ignore[arg-type]
    for name in settings:
        require(name in known, f"unknown setting {name!r}: there are {', '.join(known)}")
    return kind(**settings)


@dataclass(frozen=True)
class LogRange:
    low: float
    high: float


@dataclass(frozen=True)
class Choice:
    values: tuple[str | float, ...]


Space = dict[str, LogRange | Choice]


@dataclass(frozen=True)
class Tunable:
    """An algorithm's settings. Its fields are what a record stores and `train` takes as flags."""

    lr: float = option(2e-2, "learning rate")

    def __post_init__(self) -> None:
        require(
            hasattr(self.lr, "__float__") and 0 < self.lr < math.inf,
            f"--lr must be a positive number, not {self.lr!r}",
        )
        check_options(self)

    def space(self) -> Space:
        """What the search varies around these defaults."""
        return {"lr": LogRange(self.lr / 10, self.lr * 3)}
