"""From --search and --fix to each algorithm's search space."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import Choice, Range, Space, hints_of, parse_value, required_type
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import Json
from gamrl_ray.tasks.base import Task

# The values that a grid takes from a range.
GRID_POINTS = 5


@dataclass(frozen=True)
class _Request:
    flag: str
    text: str
    algorithms: list[str]
    name: str
    value: str
    is_for_one: bool


def search_spaces(
    task: Task,
    algorithms: list[str],
    size: int,
    search: Sequence[str],
    fix: Sequence[str],
    is_grid: bool,
) -> dict[str, SearchSpace]:
    requests = [
        _parse(flag, text, task, algorithms)
        for flag, texts in {"--search": search, "--fix": fix}.items()
        for text in texts
    ]
    return {
        name: _space(task, name, size, [x for x in requests if name in x.algorithms], is_grid)
        for name in algorithms
    }


def _hints(task: Task, algorithm: str) -> dict[str, Any]:
    config = task.algorithm(algorithm)
    hints, names = hints_of(type(task)) | hints_of(type(config)), vars(config) | task.settings()
    return {name: required_type(hints[name]) for name in names}


def _parse(flag: str, text: str, task: Task, algorithms: list[str]) -> _Request:
    left, _, value = text.rpartition("=")
    require(left and value.strip(), f"{flag} {text!r} is not NAME=VALUE")
    owner, _, name = left.strip().rpartition(".")
    chosen = [x for x in algorithms if owner in ("", x, x.rpartition(":")[2])]
    require(chosen, f"{flag} {text}: the sweep has no {owner}, but {', '.join(algorithms)}")
    name, known = name.replace("-", "_"), {x: _hints(task, x) for x in chosen}
    having = [x for x in chosen if name in known[x]]
    valid = dict.fromkeys(each for hints in known.values() for each in hints)
    require(having, f"{flag} {text}: unknown setting {name!r}; there are {', '.join(valid)}")
    return _Request(flag, text, having, name, value, bool(owner))


def _space(
    task: Task, algorithm: str, size: int, requests: list[_Request], is_grid: bool
) -> SearchSpace:
    config, hints = task.algorithm(algorithm), _hints(task, algorithm)
    dimensions: Space = dict(task.space(algorithm))
    unused_when = config.unused_when()
    for name in [*dimensions, *unused_when, *(x for each in unused_when.values() for x in each)]:
        require(
            name in hints, f"{algorithm} names the setting {name!r}, but has {', '.join(hints)}"
        )
    chosen: dict[str, _Request] = {}
    # What is said of one algorithm overrides what is said of all.
    for request in sorted(requests, key=lambda each: each.is_for_one):
        if (other := chosen.get(request.name)) and other.is_for_one == request.is_for_one:
            raise UserError(f"{request.flag} {request.text} contradicts {other.flag} {other.text}")
        chosen[request.name] = request
    fixed: Json = {}
    for name, request in chosen.items():
        try:
            dimensions[name] = each = _dimension(
                request.value, hints[name], request.flag == "--fix"
            )
            values = each.values if isinstance(each, Choice) else (each.low, each.high)
            for value in values:
                task.configured(algorithm, size, {name: value})
            require(
                name not in task.prior_settings()
                or name in vars(config)
                or task.layout().objective.metric == "ce_validation"
                or (len(values) == 1 and not request.is_for_one),
                f"{name} changes the prior, so trials would aim at different targets. It can vary "
                f"only where the objective is validation CE, not {task.layout().objective.label}",
            )
        except UserError as error:
            forms = "; a range is LOW..HIGH, and a choice is A,B,C" * str(error).endswith("number")
            raise UserError(f"{request.flag} {request.text}: {error}{forms}") from None
        if len(values) == 1:
            fixed[name] = values[0]
            del dimensions[name]
    implied = {k: v for k, v in task.settings().items() if k not in task.derived_settings()}
    space = SearchSpace({}, asdict(config) | fixed, implied, [], unused_when)
    dimensions = {name: x for name, x in dimensions.items() if _can_matter(name, space, dimensions)}
    if is_grid:
        dimensions = {name: _as_choice(each) for name, each in dimensions.items()}
    bounded = [name for name in dimensions if name in chosen or is_grid]
    space = replace(space, dimensions=dimensions, bounded=bounded)
    return replace(space, fingerprint=task.fingerprint(algorithm, space.choices()))


def _can_matter(name: str, space: SearchSpace, dimensions: Space) -> bool:
    for other, idle in space.unused_when.get(name, {}).items():
        dimension = dimensions.get(other, Choice(((space.implied | space.defaults).get(other, 0),)))
        if isinstance(dimension, Choice) and all(value in idle for value in dimension.values):
            return False
    return True


def _as_choice(dimension: Range | Choice) -> Choice:
    if isinstance(dimension, Choice):
        return dimension
    exact = Range(dimension.low, dimension.high)
    points = (float(f"{exact.at(n / (GRID_POINTS - 1)):.6g}") for n in range(GRID_POINTS))
    return Choice(tuple(dict.fromkeys(map(dimension.nearest, points))))


def _dimension(text: str, hint: Any, is_one_value: bool) -> Range | Choice:
    low, dots, high = text.partition("..")
    if dots and hint in (int, float):
        require(not is_one_value, "that is a range: use --search")
        ends = parse_value(low, hint), parse_value(high, hint)
        require(ends[0] < ends[1], "a range is LOW..HIGH, and a choice is A,B,C")
        return Range(*ends, integer=hint is int)
    values = tuple(dict.fromkeys(parse_value(each.strip(), hint) for each in text.split(",")))
    require(len(values) == 1 or not is_one_value, "that is a choice: use --search")
    return Choice(values)
