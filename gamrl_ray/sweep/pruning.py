"""Stopping search runs that fall behind their cell's earlier ones."""

import math
from dataclasses import dataclass
from itertools import accumulate

import optuna
from optuna.trial import FrozenTrial, TrialState

from gamrl_ray.results.cells import Cell
from gamrl_ray.results.layout import Objective
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Replicate, Values

# A run's peers are the best few before it.
PEERS = 3
WARM_UP_REPORTS = 2
# A run is set against where its peers were after this share of its own reports, since one with a
# low learning rate starts slowly and may end best.
PACE = 0.5
# Where these vary, equal numbers of reports are not equal amounts of training.
PACE_SETTINGS = {"round_updates", "max_updates"}


@dataclass(frozen=True)
class Peers:
    objective: Objective
    # For each, its best loss so far after each report.
    losses: tuple[tuple[float, ...], ...]

    def are_ahead_of(self, curve: list[Values]) -> bool:
        """By Optuna's median rule."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        step, study = len(curve), optuna.create_study()
        for peer in self.losses:
            loss = peer[min(max(int(step * PACE), 1), len(peer)) - 1]
            study.add_trial(_reporting(step, loss, TrialState.COMPLETE))
        own = _reporting(step, min(_losses(curve, self.objective)), TrialState.RUNNING)
        return optuna.pruners.MedianPruner(1, WARM_UP_REPORTS).prune(study, own)


def _reporting(step: int, loss: float, state: TrialState) -> FrozenTrial:
    value = loss if state == TrialState.COMPLETE else None
    return optuna.trial.create_trial(state=state, value=value, intermediate_values={step: loss})


def _losses(curve: list[Values], objective: Objective) -> list[float]:
    values = (point.get(objective.metric) for point in curve)
    return [math.inf if value is None else objective.sign * value for value in values]


def peers_of(ranking: Ranking, cell: Cell, replicate: Replicate, before: int) -> Peers | None:
    """From the finished runs of this cell and replicate in the first `before` trials."""
    plan = ranking.plan
    # Curves follow the task's own objective. A run that lags on it may be the best on another.
    if plan.chosen_objectives or PACE_SETTINGS & plan.space(cell).dimensions.keys():
        return None
    curves = [
        tuple(accumulate(_losses(record.curve, plan.objective), min))
        for number in range(before)
        for record in ranking.trial(cell, number)
        if record.status == "ok" and record.curve and record.setting.replicate == replicate
    ]
    best = sorted(curves, key=lambda curve: curve[-1])[:PEERS]
    return Peers(plan.objective, tuple(best)) if best else None
