"""Means over seeds, with Student-t intervals."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from gamrl_ray.results.layout import Quantity
from gamrl_ray.results.records import Record

# By seed and variant. None is a value that is undefined, such as a ratio over 0.
Values = dict[tuple[int, str], float | None]


@dataclass(frozen=True)
class Estimate:
    mean: float | None
    low: float | None = None
    high: float | None = None
    # Given only where some planned seeds are missing.
    seeds: int | None = None
    published: float | None = None

    @property
    def margin(self) -> float:
        return 0.0 if self.high is None or self.low is None else (self.high - self.low) / 2


@functools.cache
def _t_quantile(seeds: int) -> float:
    return float(stdtrit(seeds - 1, 0.975))


def divide(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def values_of(records: Iterable[Record], quantity: Quantity) -> Values:
    return {
        (record.setting.seed, record.setting.variant): divide(
            record.metrics.get(quantity.metric),
            record.metrics.get(quantity.over) if quantity.over else 1.0,
        )
        for record in records
        if record.status == "ok"
    }


def ratios(tops: Values, bottoms: Values) -> Values:
    return {key: divide(top, bottoms[key]) for key, top in tops.items() if key in bottoms}


def differences(values: Values, baselines: Values) -> Values:
    pairs = {key: (value, baselines[key]) for key, value in values.items() if key in baselines}
    return {key: None if a is None or b is None else a - b for key, (a, b) in pairs.items()}


def estimate(values: Values, variants: list[str], planned_seeds: int) -> Estimate:
    """The mean with its 95% interval. Variants are averaged first, since they share a seed.

    One undefined value leaves the mean undefined: dropping it would bias the rest.
    """
    if None in values.values():
        return Estimate(None)
    by_seed = [
        fmean(values[seed, variant] or 0.0 for variant in variants)
        for seed in sorted({seed for seed, _ in values})
        if all((seed, variant) in values for variant in variants)
    ]
    if not by_seed:
        return Estimate(None)
    mean, count = fmean(by_seed), len(by_seed)
    seeds = count if count < planned_seeds else None
    if count == 1:
        return Estimate(mean, seeds=seeds)
    margin = _t_quantile(count) * stdev(by_seed) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin, seeds)
