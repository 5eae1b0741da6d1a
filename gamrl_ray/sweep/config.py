"""A whole sweep as one YAML file, whose keys are the flags' names."""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import hints_of, parse_value, required_type
from gamrl_ray.results.plan import Plan
from gamrl_ray.sequences.text import read_lines
from gamrl_ray.storage import Json, write_atomically
from gamrl_ray.sweep.settings import SweepSettings, as_text, axes_from_text, axis_as_text
from gamrl_ray.tasks import TASKS
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.importing import name_of
from gamrl_ray.user_code.trust import Trust

PLANNED = ["num_samples", "sampler", "search", "fix", "search_seed", "search_batch", "tuning_seeds"]
PLANNED += ["eval_seeds", "finalists", "finalist_seeds", "eval_default"]


def read_config(path: Path) -> dict[str, list[str]]:
    """Every value stays text, as on the command line, so that a motif such as 0101 survives."""
    try:
        content = yaml.load("\n".join(read_lines(path)), _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None
    require(isinstance(content, dict), f"{path} is not a YAML mapping of flags to values")
    config = {}
    for key, value in content.items():
        if isinstance(value, dict):
            spelled = axis_as_text if key == "grid" else as_text
            value = [f"{name}={spelled(each)}" for name, each in value.items()]
        values = value if isinstance(value, list) else [value]
        require(all(isinstance(x, str) for x in values), f"{path}: {key} takes a value or a list")
        if value not in ("", "null", "~"):
            config[key.lstrip("-").replace("-", "_")] = values
    return config


def parse_config(config: dict[str, list[str]], source: object, *kinds: type) -> Json:
    """As the values of these dataclasses' fields."""
    hints = {
        x.name: hints_of(kind)[x.name]
        for kind in kinds
        for x in fields(kind)
        if "help" in x.metadata
    }
    parsed: Json = {}
    for name, texts in config.items():
        require(
            name in hints, f"{source}: unknown key {name!r}; there are task, {', '.join(hints)}"
        )
        hint = required_type(hints[name])
        is_many = get_origin(hint) is tuple
        try:
            require(is_many or len(texts) == 1, "it takes one value")
            values = [parse_value(x, get_args(hint)[0] if is_many else hint) for x in texts]
        except UserError as error:
            raise UserError(f"{source}: {name}: {error}") from None
        parsed[name] = tuple(values) if is_many else values[0]
    return parsed


def admit_code(config: dict[str, list[str]], trusted: Collection[str]) -> None:
    """A config is a stored file, which may be anyone's."""
    options = {name: list(values) for name, values in config.items()}
    for axis, values in axes_from_text(config.get("grid", [])).items():
        options.setdefault("algorithms" if axis == "algorithm" else axis, []).extend(values)
    Trust(trusted).admit_options(options)


def sweep_settings(path: Path, task: Task, given: Json) -> Json:
    """For a task that is given as it is: the file's settings of the sweep, under those given."""
    own = {"task", "trust", *(each.name for each in fields(task)), *given}
    config = {name: value for name, value in read_config(path).items() if name not in own}
    admit_code(config, given.get("trust", ()))
    return parse_config(config, path, SweepSettings) | given


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        return super().construct_mapping(node, deep)


def write_config(path: Path, task: Task, plan: Plan) -> None:
    """Without the folder, the cluster or W&B, which are no part of the results."""
    kind = type(task)
    is_ours = TASKS.get(task.name, [""])[0] == f"{kind.__module__}:{kind.__name__}"
    config: Json = {"task": task.name if is_ours else name_of(kind)}
    for each in fields(task):
        value = getattr(task, each.name)
        if "help" in each.metadata and value is not None and (value != () or each.default != ()):
            config[each.name] = _plain(
                value, "Path" in str(each.type) or each.metadata["positional"]
            )
    config |= {"sizes": plan.sizes, "algorithms": plan.algorithms}
    config |= {"grid": plan.grid} if plan.grid else {}
    if plan.chosen_objectives:
        config["objective"] = axis_as_text(plan.chosen_objectives)
    config |= {name: getattr(plan, name) for name in PLANNED}
    top = "# Repeat this sweep with: gamrl sweep --config THIS_FILE --out ANOTHER_FOLDER\n"
    if not (is_ours or ":" in config["task"]) or any(
        "help" not in x.metadata for x in fields(task)
    ):
        top = "# A task from Python. Repeat with: run_sweep(task, config=THIS_FILE, out=...)\n"
    write_atomically(
        path, (top + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)).encode()
    )


def _plain(value: object, may_be_path: bool) -> object:
    if isinstance(value, tuple):
        return [_plain(each, may_be_path) for each in value]
    if may_be_path and (path := Path(str(value)).expanduser()).exists():
        return str(path.absolute())
    return value if type(value) in (bool, int, float) else str(value)
