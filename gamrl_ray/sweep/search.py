"""Trials from Optuna's TPE. A study is rebuilt from the records for each batch."""

from dataclasses import asdict

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from gamrl_ray.options import LogRange, Space
from gamrl_ray.results.plan import Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.storage import Json, digest
from gamrl_ray.tasks.base import Task

# Optuna's own 10 random trials would be half of a cell's usual budget.
RANDOM_TRIALS = 4


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    return {
        name: FloatDistribution(each.low, each.high, log=True)
        if isinstance(each, LogRange)
        else CategoricalDistribution(each.values)
        for name, each in space.items()
    }


def propose(task: Task, ranking: Ranking, cell: Cell, batch: range) -> list[Json]:
    """The batch's settings, given that all trials before it are finished.

    Trial 0 is the default setting, and one that has a record keeps what is recorded.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    defaults = asdict(task.algorithms()[cell.algorithm])
    distributions = _distributions(task.space(cell.algorithm))
    study = optuna.create_study(direction="minimize")
    for number in range(batch.start):
        params = ranking.trial(cell, number)[0].setting.params
        study.add_trial(
            optuna.trial.create_trial(
                params={name: params[name] for name in distributions},
                distributions=distributions,
                value=ranking.loss(cell, number),
            )
        )
    trials = []
    for number in batch:
        seed = int(digest([str(cell), number])[:8], 16)
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        params = defaults | study.ask(distributions).params if number else defaults
        trials.append(ranking.params(cell, number) or params)
    return trials
