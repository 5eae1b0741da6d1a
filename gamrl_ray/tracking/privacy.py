"""What may leave the machine: no row of the data, no host's name and no absolute path."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gamrl_ray.results.plan import Plan
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.storage import digest

FOLDERS = re.compile(r"""(?:^|(?<=[\s'":=(]))(?:[A-Za-z]:\\|/)(?:[^/\\\s'":][^/\\'":\n]*[/\\])+""")
# Messages give a user's text as Python's repr does.
QUOTED = re.compile(r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""")


def without_paths(value: Any, axis_values: Iterable[Any] = ()) -> Any:
    """JSON data, with each absolute path cut to its last name.

    One that is the value of an axis gets a hash too, since two files may have the same name.
    """
    paths = [x for x in axis_values if isinstance(x, str) and FOLDERS.search(x)]
    if isinstance(value, dict):
        return {without_paths(k, paths): without_paths(v, paths) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(each, paths) for each in value]
    if not isinstance(value, str) or value.isidentifier():
        return value
    for path in sorted(paths, key=len, reverse=True):
        value = value.replace(path, f"{FOLDERS.sub('', path)}#{digest(path)[:6]}")
    return FOLDERS.sub("", value)


def shareable_plan(plan: Plan) -> Plan:
    values = [value for each in plan.grid.values() for value in each]
    return Plan.from_json(without_paths(plan.to_json(), values), plan.name)


def shareable_setting(setting: Setting) -> Setting:
    return Setting(**without_paths(setting.to_json(), setting.axes.values()))


def shareable(record: Record) -> Record:
    """An exception's text can hold anything, so only its type is kept."""
    kind = re.match(r"[\w.]+(?=:|$)", record.reason)
    reduced = replace(
        record,
        exhibits=[each for each in record.exhibits if each.get("is_shareable")],
        warnings=[QUOTED.sub("'...'", each) for each in record.warnings],
        error=record.error if record.status != "failed" else kind[0] if kind else "see the record",
        provenance={k: v for k, v in record.provenance.items() if k != "host"},
    )
    stored = without_paths(reduced.to_json(), record.setting.axes.values())
    return Record.from_json(stored, record.run_id)
