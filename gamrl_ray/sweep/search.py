"""Each trial's setting. It follows from the plan and from a fixed set of earlier trials."""

import math
import random
from itertools import product

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from gamrl_ray.errors import require
from gamrl_ray.options import Choice, Range
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.space import SearchSpace
from gamrl_ray.storage import Json, digest

# Optuna's own 10 random trials would be half of a cell's usual budget.
RANDOM_TRIALS = 4
MAX_GRID = 100_000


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


def every_setting(space: SearchSpace) -> list[Json]:
    """Every distinct setting, of a space of choices."""
    axes = [each.values for each in space.dimensions.values() if isinstance(each, Choice)]
    require(math.prod(map(len, axes)) <= MAX_GRID, f"the grid is past {MAX_GRID:,} settings")
    settings = (space.setting(dict(zip(space.dimensions, x, strict=True))) for x in product(*axes))
    return list({digest(each): each for each in settings}.values())


class CellSearch:
    """Gives a cell's trials in order. Those within a trial's horizon must have finished."""

    def __init__(self, ranking: Ranking, cell: Cell) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.ranking, self.plan, self.cell = ranking, ranking.plan, cell
        self.space = self.plan.space(cell)
        self.given, self._told, self._numbers = 0, 0, list[int]()
        self._study = optuna.create_study(direction="minimize")
        self._untried: list[Json] = []
        if self.plan.sampler == "grid":
            recorded = filter(
                None, (ranking.params(cell, n) for n in range(self.plan.budgets[cell]))
            )
            tried, points = (
                {digest(self.space.searched(x)) for x in recorded},
                every_setting(self.space),
            )
            random.Random(self._seed("grid")).shuffle(points)
            self._untried = [x for x in points if digest(self.space.searched(x)) not in tried]

    def next_trial(self) -> Json:
        """A trial that has a record keeps what is recorded."""
        number, self.given = self.given, self.given + 1
        params = self.ranking.params(self.cell, number) or self._suggest(number)
        if self.plan.sampler == "tpe":
            running = optuna.trial.create_trial(
                state=TrialState.RUNNING, **as_optuna(self.space, params)
            )
            self._study.add_trial(running)
            self._numbers.append(len(self._study.get_trials(deepcopy=False)) - 1)
        return params

    def _suggest(self, number: int) -> Json:
        space, sampler = self.space, self.plan.sampler
        if sampler == "grid":
            return self._untried.pop() if self._untried else space.defaults
        if number == 0:
            return space.setting(space.nearest)
        if sampler == "qmc":
            from scipy.stats.qmc import Sobol

            sobol = Sobol(len(space.dimensions), seed=self._seed("qmc"))
            shares = (sobol.fast_forward(number - 1) if number > 1 else sobol).random(1)[0].tolist()
            return space.setting(
                {k: v.at(x) for (k, v), x in zip(space.dimensions.items(), shares, strict=True)}
            )
        self._study.sampler = optuna.samplers.RandomSampler(self._seed(number))
        if sampler == "tpe":
            for told in range(self._told, self.plan.horizon(number)):
                self._study.tell(self._numbers[told], self.ranking.loss(self.cell, told))
            self._told = self.plan.horizon(number)
            self._study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS, seed=self._seed(number)
            )
        asked = self._study.ask({name: distribution(x) for name, x in space.dimensions.items()})
        # It is added again as a recorded trial would be, so that an interruption changes nothing.
        self._study.tell(asked, state=TrialState.FAIL)
        return space.setting(asked.params)

    def _seed(self, purpose: int | str) -> int:
        seed = [self.plan.search_seed] if self.plan.search_seed else []
        return int(digest([str(self.cell), purpose, *seed])[:8], 16)
