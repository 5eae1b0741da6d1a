"""What may leave the machine: no row of the data, no host's name and no absolute path."""

import re
from dataclasses import replace
from typing import Any

from gamrl_ray.results.plan import Plan
from gamrl_ray.results.records import Record

FOLDERS = re.compile(r"""(?:^|(?<=[\s'":=(]))(?:[A-Za-z]:\\|/)(?:[^/\\\s'":][^/\\'":\n]*[/\\])+""")
# Messages give a user's text as Python's repr does.
QUOTED = re.compile(r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""")


def without_paths(value: Any) -> Any:
    """JSON data, with each absolute path cut to its last name."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(each) for each in value]
    return FOLDERS.sub("", value) if isinstance(value, str) and not value.isidentifier() else value


def shareable_plan(plan: Plan) -> Plan:
    return Plan.from_json(without_paths(plan.to_json()), plan.name)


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
    return Record.from_json(without_paths(reduced.to_json()), record.run_id)
