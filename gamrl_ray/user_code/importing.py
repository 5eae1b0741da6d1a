"""Importing what `module:name` names."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from gamrl_ray.errors import UserError, require


def import_function(name: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"cannot import {name}: {error}") from None
    require(callable(function), f"{name} is not a function or a class")
    return function


def is_installed(name: str) -> bool:
    """Whether the module of `module:name` is on the import path, found without importing it."""
    top = re.split("[.:]", name)[0]
    return top in sys.modules or (top.isidentifier() and find_spec(top) is not None)


def import_class(name: str, base: type, what: str) -> Any:
    found = import_function(name)
    require(isinstance(found, type) and issubclass(found, base), f"{name} is not {what}")
    return found


def name_of(kind: type) -> str:
    """`module:Name`, or the bare name of a class that only the running script or notebook has."""
    is_importable = kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
    return f"{kind.__module__}:{kind.__qualname__}" if is_importable else kind.__name__


def check_is_dataclass(kind: type) -> None:
    """Without the decorator, a class's own fields would be ignored in silence."""
    declared = [
        name for name, hint in inspect.get_annotations(kind).items() if "ClassVar" not in str(hint)
    ]
    require(
        not declared or "__dataclass_fields__" in vars(kind),
        f"{kind.__name__} has fields, so it needs @dataclass(frozen=True)",
    )
