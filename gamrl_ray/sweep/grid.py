"""From --grid to a sweep's axes, and from axes to cells."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, get_args, get_origin

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import did_you_mean, hints_of, parse_value, required_type
from gamrl_ray.results.cells import ALGORITHM, SIZE, Cell
from gamrl_ray.results.folder import Say
from gamrl_ray.runs.experiment import Experiment

MAX_CELLS = 10_000
Axes = dict[str, list[Any]]


def typed_axes(
    experiment: Experiment, algorithms: list[str], axes: Mapping[str, Sequence[str]]
) -> Axes:
    """Each value in its option's type. A path stays text, since it is part of a cell's name."""
    task_hints = hints_of(type(experiment.task))
    hints = {name: task_hints[name] for name in experiment.options}
    for config in map(experiment.algorithm, algorithms):
        hints |= {name: hints_of(type(config))[name] for name in vars(config)}
    typed = {}
    for name, texts in axes.items():
        known = [*hints, SIZE, experiment.task.size_name, ALGORITHM]
        require(name in hints, f"--grid: unknown option {name!r}{nearest(name, known)}")
        hint = required_type(hints[name])
        hint = get_args(hint)[0] if get_origin(hint) is tuple else hint
        try:
            values = [parse_value(text, str if hint is Path else hint) for text in texts]
        except UserError as error:
            raise UserError(f"--grid {name}: {error}") from None
        typed[name] = list(dict.fromkeys(values))
    return typed


def nearest(name: str, known: Sequence[str]) -> str:
    """The end of a message about a wrong name."""
    return did_you_mean(name, known) or f"; there are {', '.join(dict.fromkeys(known))}"


def cells_of(
    experiment: Experiment, sizes: list[int], algorithms: list[str], grid: Axes, say: Say
) -> list[Cell]:
    """Every combination that can run. Each value of each axis must have one."""
    count = len(sizes) * len(algorithms) * math.prod(map(len, grid.values()))
    require(count <= MAX_CELLS, f"the grid has {count:,} cells, and the limit is {MAX_CELLS:,}")
    cells: dict[Cell, None] = {}
    refused: dict[Cell, UserError] = {}
    for size, values, name in product(sizes, product(*grid.values()), algorithms):
        options = _effective(experiment, name, dict(zip(grid, values, strict=True)))
        cell = Cell({SIZE: size, ALGORITHM: name} | options)
        try:
            own = experiment.at(options, name)
            own.configured(name, size, fixed_by(own, cell))
            cells[cell] = None
        except UserError as error:
            refused[cell] = error
    for cell, reason in refused.items():
        # An algorithm may suit only some values of an axis, as one that needs a twist does.
        others = [x for x in cells if x.without(ALGORITHM).agrees_with(cell)]
        if not (others and any(x.agrees_with(cell.without(*grid)) for x in cells)):
            raise UserError(f"{cell}: {reason}") if grid else reason
        say(f"There is no cell {cell}: {reason}")
    return list(cells)


def _effective(experiment: Experiment, algorithm: str, values: dict[str, Any]) -> dict[str, Any]:
    """Without the axes that the algorithm lacks, or that have no effect beside the others."""
    config = experiment.algorithm(algorithm)
    own = {k: v for k, v in values.items() if k in vars(config) or k in experiment.options}
    return {
        name: value
        for name, value in own.items()
        if not any(own.get(x) in idle for x, idle in config.unused_when().get(name, {}).items())
    }


def fixed_by(experiment: Experiment, cell: Cell) -> dict[str, Any]:
    """The algorithm's settings that a cell's axes give."""
    config = experiment.algorithm(cell.algorithm)
    return {name: value for name, value in cell.options.items() if name in vars(config)}
