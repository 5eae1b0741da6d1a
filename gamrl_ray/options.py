"""Settings that a user can give and a search can vary."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from gamrl_ray.errors import require

Config = TypeVar("Config")


def option(
    default: Any,
    summary: str,
    *,
    least: float | None = None,
    most: float | None = None,
    positional: bool = False,
    tunes: Literal["training", "prior"] | None = None,
) -> Any:
    """A dataclass field that is also a command-line argument.

    A task's option can be searched if it says what it `tunes`.
    """
    metadata = {"help": summary, "least": least, "most": most, "positional": positional}
    return field(default=default, metadata=metadata | {"tunes": tunes})


def argument(summary: str) -> Any:
    """A required field that is also a positional command-line argument."""
    return option(MISSING, summary, positional=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def hints_of(kind: type) -> dict[str, Any]:
    try:
        return get_type_hints(kind)
    except NameError:  # a class that was sent without its module, and checked before it was
        return {each.name: each.type for each in fields(kind)}


def required_type(hint: Any) -> Any:
    """X, from X | None."""
    if get_origin(hint) in (Union, UnionType):
        return next(each for each in get_args(hint) if each is not NoneType)
    return hint


def check_options(config: Any) -> None:
    """Hold values from Python to the same choices and minimums as those from the command line.

    A repeatable option becomes a tuple without repeats, whether it was a list or a single value.
    """
    hints = hints_of(type(config))
    for each in fields(config):
        value, least = getattr(config, each.name), each.metadata.get("least")
        if get_origin(hints[each.name]) is tuple:
            value = tuple(
                [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
            )
            if get_args(hints[each.name])[0] is not Path:
                value = tuple(dict.fromkeys(value))
            object.__setattr__(config, each.name, value)
        if get_origin(hint := required_type(hints[each.name])) is Literal:
            choices = get_args(hint)
            require(
                value in choices or (value is None and hint is not hints[each.name]),
                f"{flag(each.name)} must be one of {', '.join(map(str, choices))}, not {value!r}",
            )
        if least is not None and value is not None:
            for number in value if isinstance(value, tuple | list) else [value]:
                require(
                    hasattr(number, "__float__") and least <= number < math.inf,
                    f"{flag(each.name)} must be a number of at least {least}, not {number!r}",
                )
                most = each.metadata.get("most") or math.inf
                require(number <= most, f"{flag(each.name)} {number} is past the limit of {most:,}")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about a wrong name. It is empty if no name is close."""
    return "".join(f"; did you mean {x}?" for x in get_close_matches(name, known, n=1))


def parse_value(text: str, hint: Any) -> Any:
    if hint is bool or get_origin(hint) is Literal:
        choices = {str(each).lower(): each for each in get_args(hint) or (True, False)}
        close = did_you_mean(text, choices)
        require(text.lower() in choices, f"{text!r} is none of {', '.join(choices)}{close}")
        return choices[text.lower()]
    if hint not in (int, float):
        return Path(text) if hint is Path else text
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    kind, is_valid = ("whole ", number.is_integer()) if hint is int else ("", math.isfinite(number))
    require(is_valid, f"{text!r} is not a {kind}number")
    return int(text) if hint is int and text.isdigit() else hint(number)


def build(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    """A dataclass from keywords, with one line for one that it does not have."""
    known = [each.name for each in fields(kind)]  # type: ignore[arg-type]
    for name in settings:
        require(name in known, f"unknown setting {name!r}: there are {', '.join(known)}")
    return kind(**settings)


@dataclass(frozen=True)
class Range:
    """On a log scale if it lies above 0."""

    low: float
    high: float
    integer: bool = False

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def at(self, share: float) -> float:
        """The value at a share of the way from low to high."""
        low, high = self.low - self.integer / 2, self.high + self.integer / 2
        return self.nearest(
            low * (high / low) ** share if self.low > 0 else low + share * (high - low)
        )

    def nearest(self, value: float | None) -> float:
        value = self.at(0.5) if value is None else min(max(value, self.low), self.high)
        return round(value) if self.integer else value


class LogRange(Range):
    """The same, for a setting that is a scale."""


@dataclass(frozen=True)
class Choice:
    values: tuple[str | bool | int | float, ...]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def at(self, share: float) -> Any:
        return self.values[int(share * len(self.values))]

    def nearest(self, value: Any) -> Any:
        if value in self or not isinstance(value, int | float):
            return value if value in self else self.values[0]
        return min(self.values, key=lambda each: abs(float(each) - value))


Space = dict[str, Range | Choice]
# By setting, the values of other settings under which it has no effect.
Conditions = dict[str, dict[str, list[Any]]]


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

    def unused_when(self) -> Conditions:
        return {}
