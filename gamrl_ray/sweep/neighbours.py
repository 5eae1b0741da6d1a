"""What a cell's search learns from the cells nearest to it."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from gamrl_ray.results.cells import SIZE, Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import Json

NEIGHBOURS = 3


def distance(one: Cell, other: Cell) -> float:
    """Another value on an axis counts as much as ten times the size."""
    apart = sum(other.get(axis, x) != x for axis, x in one.items() if axis != SIZE)
    return apart + abs(math.log10(one.size / other.size))


def neighbours_of(cell: Cell, cells: list[Cell], searched: Mapping[Cell, int]) -> dict[str, int]:
    """With the trials that each has already. Cells that have some come first.

    Only cells of the same algorithm count, so that no algorithm gains from its rivals' trials.
    """
    kin = [each for each in cells if each.algorithm == cell.algorithm and each != cell]
    kin.sort(key=lambda each: (each not in searched, distance(cell, each)))
    return {str(each): searched.get(each, 0) for each in kin[:NEIGHBOURS]}


def _finished(ranking: Ranking, cell: Cell, horizon: int) -> list[int]:
    return [number for number in range(horizon) if ranking.is_finished(cell, number)]


def _searched(ranking: Ranking, cell: Cell, number: int, space: SearchSpace) -> Json:
    """What a trial of that cell set, as far as this space has it."""
    values = ranking.plan.space(cell).searched(ranking.params(cell, number) or {})
    return {k: x for k, x in values.items() if k in space.dimensions and x in space.dimensions[k]}


def best_settings(ranking: Ranking, horizons: dict[Cell, int], space: SearchSpace) -> list[Json]:
    """Each cell's best so far, as a setting of this space."""
    found = []
    for cell, horizon in horizons.items():
        for best in [number for number in ranking.best_first(cell) if number < horizon][:1]:
            found.append(space.setting(space.nearest | _searched(ranking, cell, best, space)))
    return found


def ranked_trials(
    ranking: Ranking, horizons: dict[Cell, int], space: SearchSpace
) -> Iterator[tuple[Json, list[float]]]:
    """Each trial's settings, and for each objective the share of its cell's trials that beat it.

    Scores do not compare between cells, but these quantiles do (Salinas et al. 2020).
    """
    for cell, horizon in horizons.items():
        numbers = _finished(ranking, cell, horizon)
        losses = np.array([ranking.losses(cell, number) for number in numbers])
        for number, own in zip(numbers, losses, strict=True):
            quantiles = (losses < own).mean(0) + (losses == own).mean(0) / 2
            yield _searched(ranking, cell, number, space), quantiles.tolist()
