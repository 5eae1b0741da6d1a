"""Importing what `module:name` names, and remembering that the user named it.

A name from a stored file goes through `trust.Trust` before it gets here.
"""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.storage import is_ours
from gamrl_ray.user_code import memory

# What may stand before a feature's colon. Anything else there is a module of the user's.
FEATURE_KINDS = str.split(
    "contains starts ends count fraction dna rna regex word words json copies classifier score not"
)


def names_a_function(spec: str) -> bool:
    kind, colon, _ = spec.partition(":")
    return bool(colon) and kind not in FEATURE_KINDS


class _CurrentFolder:
    """Finds modules in the current folder, but only those that the user has named."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(Path.cwd())]) if name in self.names else None


_current_folder = _CurrentFolder()


def _top_module(name: str) -> str:
    return re.split("[.:]", name)[0]


def allow_from_current_folder(*names: str) -> None:
    _current_folder.names.update(map(_top_module, names))
    if _current_folder not in sys.meta_path:
        sys.meta_path.append(_current_folder)


def remember_folder(folder: Path) -> None:
    """The user has started a run or a sweep there, so the files in it are the user's."""
    memory.remember(str(folder.resolve()))


def is_in_foreign_folder() -> bool:
    """Inside a downloaded run, any file could pose as a package that a library looks for."""
    return any(
        is_ours(folder / name) and not memory.is_remembered(str(folder))
        for folder in (Path.cwd(), *Path.cwd().parents)
        for name in ("sweep.json", "result.json")
    )


def _with_place(name: str) -> list[str]:
    """The name and where its module lies, so that another module of that name is not the same."""
    top, spec = _top_module(name), None
    with suppress(ImportError, ValueError):
        spec = find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return [name, *sorted({os.path.realpath(x) if os.sep in x else x for x in places})]


def remember_code(name: str) -> None:
    memory.remember(_with_place(name))


def was_named(name: str) -> bool:
    return memory.is_remembered(_with_place(name))


def import_function(name: str) -> Callable[..., Any]:
    allow_from_current_folder(name)
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"cannot import {name}: {error}") from None
    require(callable(function), f"{name} is not a function or a class")
    remember_code(name)
    return function


def import_class(name: str, base: type, what: str) -> Any:
    found = import_function(name)
    require(isinstance(found, type) and issubclass(found, base), f"{name} is not {what}")
    return found


def name_of(kind: type) -> str:
    """For a class that the user gave: `module:Name`, or the bare name of a script's class."""
    if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        return kind.__name__
    remember_code(name := f"{kind.__module__}:{kind.__qualname__}")
    return name


def check_is_dataclass(kind: type) -> None:
    """Without the decorator, a class's own fields would be ignored in silence."""
    declared = [
        name for name, hint in inspect.get_annotations(kind).items() if "ClassVar" not in str(hint)
    ]
    require(
        not declared or "__dataclass_fields__" in vars(kind),
        f"{kind.__name__} has fields, so it needs @dataclass(frozen=True)",
    )
