"""Each trial's setting. It follows from the plan and from a fixed set of earlier trials."""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice, product
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from gamrl_ray.errors import require
from gamrl_ray.options import Choice, Range
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import Json, digest
from gamrl_ray.sweep.neighbours import best_settings, ranked_trials

# Optuna's own 10 random trials would be half of a cell's usual budget.
RANDOM_TRIALS = 4
MAX_GRID = 100_000
# How often a sampler may suggest what has been tried, before a plainer one takes over.
ATTEMPTS = 5
LEARNING_SAMPLERS: dict[str, Callable[..., optuna.samplers.BaseSampler]] = {
    "tpe": optuna.samplers.TPESampler,
    "gp": optuna.samplers.GPSampler,
}


def distribution(dimension: Range | Choice) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(dimension.values)
    if dimension.integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.low > 0)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.low > 0)


def as_optuna(space: SearchSpace, params: Json) -> Json:
    """A trial's arguments. Optuna takes no value outside its distribution, such as a default."""
    inside = {k: v for k, v in space.searched(params).items() if v in space.dimensions[k]}
    return {
        "params": inside,
        "distributions": {k: distribution(space.dimensions[k]) for k in inside},
    }


def _values(dimension: Range | Choice) -> Sequence[Any] | None:
    """None where there is no end of them."""
    if isinstance(dimension, Choice):
        return dimension.values
    return range(int(dimension.low), int(dimension.high) + 1) if dimension.integer else None


def is_finite(space: SearchSpace) -> bool:
    """Whether its settings are few enough to list."""
    axes = [_values(each) for each in space.dimensions.values()]
    return math.prod(math.inf if each is None else len(each) for each in axes) <= MAX_GRID


def every_setting(space: SearchSpace) -> list[Json]:
    """Every distinct setting."""
    require(is_finite(space), f"the grid is past {MAX_GRID:,} settings")
    axes = [_values(each) or () for each in space.dimensions.values()]
    settings = (space.setting(dict(zip(space.dimensions, x, strict=True))) for x in product(*axes))
    # The first trial's can lie outside them, where the user gave no bounds.
    first = space.setting(space.nearest)
    return list({digest(space.searched(each)): each for each in [*settings, first]}.values())


class CellSearch:
    """Gives a cell's trials in order. Those within a trial's horizons must have finished."""

    def __init__(self, ranking: Ranking, cell: Cell) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.ranking, self.plan, self.cell = ranking, ranking.plan, cell
        self.space = self.plan.space(cell)
        self.given: list[Json] = []
        recorded = (ranking.params(cell, number) for number in range(self.plan.budgets[cell]))
        self._tried = {self._key(params) for params in recorded if params}
        # The cell's own trials, with their numbers there, and how many of them it has been told.
        self._study, self._numbers, self._told = self._new_study(), list[int](), 0

    def next_trial(self) -> Json:
        """A trial that has a record keeps what is recorded. No setting is given twice."""
        number = len(self.given)
        params = self.ranking.params(self.cell, number) or next(
            (each for each in self._candidates(number) if self._key(each) not in self._tried),
            self.space.defaults,
        )
        self.given.append(params)
        self._tried.add(self._key(params))
        if self.plan.sampler in LEARNING_SAMPLERS:
            self._study.add_trial(self._as_trial(params))
            self._numbers.append(len(self._study.get_trials(deepcopy=False)) - 1)
        return params

    def _candidates(self, number: int) -> Iterator[Json]:
        """The settings that this trial might have, in the order in which they are wanted."""
        space, sampler = self.space, self.plan.sampler
        if sampler != "grid" and number == 0:
            yield space.setting(space.nearest)
        if sampler == "qmc":
            yield self._sobol_point(number)
        if sampler in LEARNING_SAMPLERS:
            horizons = self.plan.neighbour_horizons(self.cell, number)
            # The trials in between explore, or all cells would only pass the same few around.
            if number == 1 or number % 2 == 0:
                yield from best_settings(self.ranking, horizons, space)
            study = self._pooled_study(number, horizons) if horizons else self._own_study(number)
            study.sampler = LEARNING_SAMPLERS[sampler](
                n_startup_trials=RANDOM_TRIALS, seed=self._seed(number)
            )
            yield from islice(self._asked(study), ATTEMPTS)
        if sampler != "grid":
            study = self._new_study()
            study.sampler = optuna.samplers.RandomSampler(self._seed(number))
            yield from islice(self._asked(study), ATTEMPTS if is_finite(space) else None)
        yield from self._rest_of_grid

    @cached_property
    def _rest_of_grid(self) -> Iterator[Json]:
        """One pass serves all trials, since each setting that it has passed has been tried."""
        settings = every_setting(self.space)
        random.Random(self._seed("grid")).shuffle(settings)
        return reversed(settings)

    def _sobol_point(self, number: int) -> Json:
        from scipy.stats.qmc import Sobol

        sobol = Sobol(len(self.space.dimensions), seed=self._seed("qmc"))
        shares = (sobol.fast_forward(number - 1) if number > 1 else sobol).random(1)[0].tolist()
        dimensions = zip(self.space.dimensions.items(), shares, strict=True)
        return self.space.setting({name: each.at(share) for (name, each), share in dimensions})

    def _own_study(self, number: int) -> optuna.Study:
        for told in range(self._told, self.plan.horizon(number)):
            self._study.tell(self._numbers[told], self.ranking.losses(self.cell, told))
        self._told = self.plan.horizon(number)
        return self._study

    def _pooled_study(self, number: int, horizons: dict[Cell, int]) -> optuna.Study:
        study, own = self._new_study(), self.plan.horizon(number)
        for params, ranks in ranked_trials(self.ranking, {self.cell: own} | horizons, self.space):
            study.add_trial(self._as_trial(params, ranks))
        study.add_trials(map(self._as_trial, self.given[own:]))
        return study

    def _asked(self, study: optuna.Study) -> Iterator[Json]:
        distributions = {name: distribution(x) for name, x in self.space.dimensions.items()}
        while True:
            with warnings.catch_warnings(action="ignore"):
                trial = study.ask(distributions)
            # It is added again as a recorded trial would be, so an interruption changes nothing.
            study.tell(trial, state=TrialState.FAIL)
            yield self.space.setting(trial.params)

    def _new_study(self) -> optuna.Study:
        return optuna.create_study(directions=["minimize"] * len(self.plan.objectives))

    def _as_trial(self, params: Json, losses: list[float] | None = None) -> FrozenTrial:
        state = TrialState.COMPLETE if losses else TrialState.RUNNING
        return optuna.trial.create_trial(
            state=state, values=losses, **as_optuna(self.space, params)
        )

    def _key(self, params: Json) -> str:
        return digest(self.space.searched(params))

    def _seed(self, purpose: int | str) -> int:
        seed = [self.plan.search_seed] if self.plan.search_seed else []
        return int(digest([str(self.cell), purpose, *seed])[:8], 16)
