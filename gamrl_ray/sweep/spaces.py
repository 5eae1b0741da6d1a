"""From --search and --fix to each cell's search space."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import Choice, Range, Space, hints_of, parse_value, required_type
from gamrl_ray.results.cells import SIZE, Cell
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.sweep.grid import fixed_by
from gamrl_ray.user_code.fingerprints import plug_in_fingerprint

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
    experiment: Experiment,
    cells: list[Cell],
    search: Sequence[str],
    fix: Sequence[str],
    is_grid: bool,
) -> dict[str, SearchSpace]:
    """By the name of a cell without its size."""
    algorithms = list(dict.fromkeys(cell.algorithm for cell in cells))
    requests = [
        _parse(flag, text, experiment, algorithms)
        for flag, texts in {"--search": search, "--fix": fix}.items()
        for text in texts
    ]
    for request in requests:
        is_axis = any(request.name in cell.options for cell in cells)
        require(not is_axis, f"{request.flag} {request.text} contradicts --grid {request.name}")
    spaces = {}
    for cell in cells:
        if (name := str(cell.without(SIZE))) not in spaces:
            own = experiment.at(cell.options, cell.algorithm)
            asked = [each for each in requests if cell.algorithm in each.algorithms]
            spaces[name] = _space(own, cell, asked, is_grid)
            if own is not experiment:
                spaces[name] = replace(
                    spaces[name], task_id=own.task.id, options=own.task.identity()
                )
    return spaces


def _hints(experiment: Experiment, algorithm: str) -> dict[str, Any]:
    config, task = experiment.algorithm(algorithm), experiment.task
    hints, names = hints_of(type(task)) | hints_of(type(config)), vars(config) | task.settings()
    return {name: required_type(hints[name]) for name in names}


def _parse(flag: str, text: str, experiment: Experiment, algorithms: list[str]) -> _Request:
    left, _, value = text.rpartition("=")
    require(left and value.strip(), f"{flag} {text!r} is not NAME=VALUE")
    owner, _, name = left.strip().rpartition(".")
    chosen = [x for x in algorithms if owner in ("", x, x.rpartition(":")[2])]
    require(chosen, f"{flag} {text}: the sweep has no {owner}, but {', '.join(algorithms)}")
    name, known = name.replace("-", "_"), {x: _hints(experiment, x) for x in chosen}
    having = [x for x in chosen if name in known[x]]
    valid = dict.fromkeys(each for hints in known.values() for each in hints)
    require(having, f"{flag} {text}: unknown setting {name!r}; there are {', '.join(valid)}")
    return _Request(flag, text, having, name, value, bool(owner))


def _space(
    experiment: Experiment, cell: Cell, requests: list[_Request], is_grid: bool
) -> SearchSpace:
    task, algorithm, fixed = experiment.task, cell.algorithm, fixed_by(experiment, cell)
    config, hints = experiment.algorithm(algorithm), _hints(experiment, algorithm)
    dimensions: Space = {k: v for k, v in task.space(config).items() if k not in cell.options}
    prior_settings = [name for name in experiment.tuning("prior") if name not in vars(config)]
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
    for name, request in chosen.items():
        try:
            dimensions[name] = each = _dimension(
                request.value, hints[name], request.flag == "--fix"
            )
            values = each.values if isinstance(each, Choice) else (each.low, each.high)
            for value in values:
                experiment.configured(algorithm, cell.size, {name: value})
            require(
                name not in prior_settings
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
    space = SearchSpace({}, asdict(config) | fixed, task.settings(derived=False), [], unused_when)
    dimensions = {name: x for name, x in dimensions.items() if _can_matter(name, space, dimensions)}
    if is_grid:
        dimensions = {name: _as_choice(each) for name, each in dimensions.items()}
    bounded = [name for name in dimensions if name in chosen or is_grid]
    space = replace(space, dimensions=dimensions, bounded=bounded)
    usual = task.settings() | space.defaults
    return replace(
        space,
        fingerprint=plug_in_fingerprint(*experiment.classes(algorithm, space.choices())),
        nearest={name: dimensions[name].nearest(usual[name]) for name in bounded},
        prior_settings=prior_settings,
        preparation_id=experiment.preparation_id(algorithm, space.choices()),
    )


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
