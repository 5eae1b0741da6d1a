"""Importing what `module:name` names."""

import pkgutil
from collections.abc import Callable
from typing import Any

from gamrl_ray.errors import UserError, require


def import_function(name: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"cannot import {name}: {error}") from None
    require(callable(function), f"{name} is not a function")
    return function
