"""JSON lines, and files that are one JSON array."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.sequences.text import composed
from gamrl_ray.storage import Json


def json_records(lines: list[str], path: Path) -> Iterator[tuple[Json, str]]:
    """Each object, and where it stands. A bare value becomes the object {"text": value}."""
    if next(filter(str.strip, lines), "").lstrip().startswith("["):
        array = _parsed("\n".join(lines), path, 0)
        values = [(each, f"{path}, record {n}") for n, each in enumerate(array, 1)]
    else:
        numbered = ((n, line) for n, line in enumerate(lines) if line.strip())
        values = [(_parsed(line, path, n), f"{path}, line {n + 1}") for n, line in numbered]
    return ((x if isinstance(x, dict) else {"text": x}, where) for x, where in values)


def _parsed(text: str, path: Path, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = lines_before + getattr(error, "lineno", 1)
        raise UserError(
            f"{path}, line {line} is not JSON: the file must be one array, or an object a line"
        ) from None


def text_at(record: Json, column: str | None, where: str) -> str:
    """`column` is a key, or keys and list places joined by dots. By default it is `text`."""
    values = dict(_flattened(record))
    key = column or (next(iter(values)) if len(values) == 1 else "text")
    if key not in values:
        keys = ", ".join(map(repr, list(values)[:20]))
        raise UserError(f"{where}: give --column one of its keys, {keys}")
    require(isinstance(values[key], str), f"{where}: {key!r} is not text")
    return composed(values[key])


def _flattened(value: Json | list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(each, dict | list):
            yield from _flattened(each, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", each
