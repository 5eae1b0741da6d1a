"""Files of prompts, whose rows may have fields that fill {name} in a template or a feature."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import did_you_mean
from gamrl_ray.sequences.batch import Prompt
from gamrl_ray.sequences.json_files import json_records, text_at
from gamrl_ray.sequences.readers import Source, format_of, read_texts
from gamrl_ray.sequences.tables import Table
from gamrl_ray.sequences.text import composed, read_lines
from gamrl_ray.storage import Json

# A name starts with a letter, so a regular expression's {2,3} is none. {{name}} is no field either.
FIELD = re.compile(r"\{\{([^\W\d][\w. -]*)\}\}|\{([^\W\d][\w. -]*)\}")


def named_fields(template: str) -> list[str]:
    return list(dict.fromkeys(match[2] for match in FIELD.finditer(template) if match[2]))


def filled(template: str, fields: Json, quoted: Callable[[str], str] = str) -> list[str]:
    """One text for each item of a field that is a list."""
    names = named_fields(template)
    for name in names:
        require(name in fields, f"this needs a row with the field {name!r}: give --prompts")
    choices = product(*map(_items, map(fields.get, names)))

    def text(values: Json) -> str:
        return FIELD.sub(lambda x: quoted(values[x[2]]) if x[2] else f"{{{x[1]}}}", template)

    return [text(dict(zip(names, each, strict=True))) for each in choices]


def _items(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value]


def _field(row: Json, name: str) -> str | list[str]:
    """By its key, or by keys and list places that dots join."""
    value: Any = row
    for key in [name] if name in row else name.split("."):
        own = dict(enumerate(value)) if isinstance(value, list) else value
        keys = {str(each): each for each in own} if isinstance(own, dict) else {}
        require(key in keys, f"there is no field {name!r}{did_you_mean(key, keys)}")
        value = own[keys[key]]
    for item in _items(value):
        is_plain = isinstance(item, str | int | float) and not isinstance(item, bool)
        # pandas writes a missing value as NaN.
        require(not (isinstance(item, float) and math.isnan(item)), f"the field {name!r} is NaN")
        require(is_plain, f"the field {name!r} is neither text, a number nor a list of those")
    texts = [composed(str(item)) for item in _items(value)]
    return texts if isinstance(value, list) else texts[0]


@dataclass(frozen=True)
class Row:
    prompt: Prompt
    # All that the file has for it, and where it stands there.
    fields: Json
    where: str


def prompt_of(row: Json, text: str, template: str | None, wanted: Sequence[str]) -> Prompt:
    """`text` is the prompt unless there is a `template`. Features use the `wanted` fields."""
    if template is not None:
        values = {name: ", ".join(_items(_field(row, name))) for name in named_fields(template)}
        (text,) = filled(composed(template), values)
    fields = {name: _field(row, name) for name in sorted(wanted)}
    for name, value in fields.items():
        require(all(_items(value)), f"the field {name!r}, which a feature needs, has an empty text")
    return Prompt(text, json.dumps(fields) if fields else "")


def read_rows(source: Source, template: str | None, wanted: Sequence[str]) -> list[Row]:
    """In the file's order. A line of a plain file is the field `text`."""
    rows, names = [], [*named_fields(template or ""), *wanted]
    for fields, text, where in _records(source, template is not None, names):
        try:
            rows.append(Row(prompt_of(fields, text, template, wanted), fields, where))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    require(rows, f"{source.file} has no prompts")
    return rows


def _records(
    source: Source, has_template: bool, names: list[str]
) -> Iterator[tuple[Json, str, str]]:
    path = Path(source.file).expanduser()
    lines = read_lines(path)
    require(any(map(str.strip, lines)), f"{path} is empty")
    kind = format_of(source, lines)
    if kind == "jsonl":
        for fields, where in json_records(lines, path):
            text = "" if has_template else text_at(fields, source.column, where)
            require(has_template or text.strip(), f"{where} is empty")
            yield fields, text, where
    elif kind == "table":
        column = source.column or next(iter(names if has_template else ()), None)
        for number, text, fields in Table(path, lines, source.header).named_rows(column):
            require(has_template or text.strip(), f"{path}, line {number} is empty")
            yield fields, text, f"{path}, line {number}"
    else:
        for number, text in enumerate(read_texts(source).texts, 1):
            yield {"text": text} if names else {}, text, f"{path}, record {number}"
