"""Command-line arguments from the fields of dataclasses.

docs/internals.md says why this is not left to a library.
"""

import argparse
from collections.abc import Iterable
from dataclasses import MISSING, Field, fields
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import flag, required_type
from gamrl_ray.storage import Json


class Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        # An abbreviation that works today would break on the day that a similar flag is added.
        super().__init__(**arguments, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def add_options(
    parser: Parser,
    title: str,
    configs: Iterable[type],
    defaults: bool = True,
    positionals_required: bool = True,
) -> None:
    """An argument that is left out stays out of the result, so the dataclass keeps its default."""
    group, seen = parser.add_argument_group(title), set()
    for config in configs:
        hints = get_type_hints(config)
        for each in sorted(fields(config), key=lambda each: each.kw_only is True):
            if "help" not in each.metadata or each.name in seen:
                continue
            seen.add(each.name)
            arguments = _arguments(each, hints[each.name], defaults)
            if not each.metadata["positional"]:
                group.add_argument(flag(each.name), default=argparse.SUPPRESS, **arguments)
                continue
            if each.default is not MISSING or not positionals_required:
                arguments |= {"nargs": "*" if "nargs" in arguments else "?", "default": None}
            arguments["metavar"] = each.name.upper()
            group.add_argument(each.name, **arguments)


def _arguments(field: Field[Any], hint: Any, with_default: bool) -> Json:
    summary, default = field.metadata["help"], field.default
    if with_default and default not in (None, (), MISSING) and hint is not bool:
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        summary += f" (default: {shown})"
    arguments: Json = {"help": summary.replace("%", "%%")}
    if hint is bool:
        return arguments | {"action": argparse.BooleanOptionalAction if default else "store_true"}
    if (hint := required_type(hint)) is bool:
        return arguments | {"action": argparse.BooleanOptionalAction}
    if get_origin(hint) is tuple:
        hint = get_args(hint)[0]
        arguments |= {"nargs": "+", "action": "extend"}
    if get_origin(hint) is Literal:
        return arguments | {"choices": get_args(hint)}
    metavar = {int: "N", float: "X", str: "TEXT"}.get(hint, "PATH")
    return arguments | {"type": hint, "metavar": metavar}


def add_cell(group: Any) -> None:
    """For choosing among a sweep's winners."""
    group.add_argument(
        "--cell",
        action="extend",
        nargs="+",
        default=[],
        metavar="AXIS=VALUE",
        help="values on the sweep's grid (default: each axis's first)",
    )


def cell_in(arguments: argparse.Namespace) -> dict[str, str]:
    pairs = [each.partition("=") for each in arguments.cell]
    require(all(equals for _, equals, _ in pairs), "--cell takes AXIS=VALUE")
    return {axis.replace("-", "_"): value for axis, _, value in pairs}


def given(arguments: argparse.Namespace, *configs: type) -> Json:
    names = {each.name for config in configs for each in fields(config)}
    return {k: v for k, v in vars(arguments).items() if k in names and v not in (None, [])}
