"""Stopping search runs that learn at less than half the pace of their cell's median run."""

import math
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

from gamrl_ray.results.cells import Cell
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Replicate

FEWEST_PEERS = 3
WARM_UP_REPORTS = 6
# Where these vary, equal numbers of reports are not equal amounts of training.
PACE_SETTINGS = {"round_updates", "max_updates"}


@dataclass(frozen=True)
class PruningThreshold:
    """After each report, the median of the peers' best loss so far."""

    metric: str
    sign: int
    losses: tuple[float, ...]

    def is_missed_by(self, curve: list[dict[str, float | None]]) -> bool:
        if len(curve) < WARM_UP_REPORTS:
            return False
        halfway = min(len(curve) // 2, len(self.losses)) - 1
        return min(_losses(curve, self.metric, self.sign)) > self.losses[halfway]


def _losses(curve: list[dict[str, float | None]], metric: str, sign: int) -> list[float]:
    return [math.inf if (value := point.get(metric)) is None else sign * value for point in curve]


def threshold_for(
    ranking: Ranking, cell: Cell, replicate: Replicate, before: int
) -> PruningThreshold | None:
    """From the finished runs of this cell and replicate in the first `before` trials."""
    if PACE_SETTINGS & ranking.plan.space(cell).dimensions.keys():
        return None
    metric = ranking.plan.layout.objective.metric
    peers = [
        list(accumulate(_losses(record.curve, metric, ranking.sign), min))
        for number in range(before)
        for record in ranking.trial(cell, number)
        if record.status == "ok" and record.curve and record.setting.replicate == replicate
    ]
    if len(peers) < FEWEST_PEERS:
        return None
    reports = range(max(map(len, peers)))
    losses = (median(peer[min(report, len(peer) - 1)] for peer in peers) for report in reports)
    return PruningThreshold(metric, ranking.sign, tuple(losses))
