"""Means over seeds, with Student-t intervals."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import TypeVar

from scipy.special import stdtr, stdtrit

from gamrl_ray.results.layout import Quantity
from gamrl_ray.results.records import Record

# By seed and variant. None is a value that is undefined, such as a ratio over 0.
Values = dict[tuple[int, str], float | None]
Bounds = tuple[float, float]
Key = TypeVar("Key")
ANY, SIGNIFICANCE = (-math.inf, math.inf), 0.05
DAGGER = f"† marks what survives Holm's correction for all of them, at {SIGNIFICANCE:.0%}."


@dataclass(frozen=True)
class Estimate:
    mean: float | None
    low: float | None = None
    high: float | None = None
    # Given only where some planned seeds are missing.
    seeds: int | None = None
    published: float | None = None
    # Where it is to be shown in place of the interval.
    sd: float | None = None
    # For a difference, its corrected p-value.
    p: float | None = None
    is_best: bool = False

    @property
    def is_clear(self) -> bool:
        return self.p is not None and self.p < SIGNIFICANCE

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


def _by_seed(values: Values, variants: list[str]) -> list[float]:
    """Variants are averaged first, since they share a seed.

    One undefined value leaves the mean undefined: dropping it would bias the rest.
    """
    return [
        fmean(values[seed, variant] or 0.0 for variant in variants)
        for seed in sorted({seed for seed, _ in values})
        if all((seed, variant) in values for variant in variants) and None not in values.values()
    ]


def estimate(
    values: Values,
    variants: list[str],
    planned_seeds: int,
    bounds: Bounds = ANY,
    with_sd: bool = False,
) -> Estimate:
    """The mean with its 95% interval. Cutting that to the quantity's range costs no coverage."""
    if not (by_seed := _by_seed(values, variants)):
        return Estimate(None)
    mean, count = fmean(by_seed), len(by_seed)
    seeds = count if count < planned_seeds else None
    if count == 1:
        return Estimate(mean, seeds=seeds)
    margin = _t_quantile(count) * stdev(by_seed) / math.sqrt(count)
    low, high = max(mean - margin, min(bounds[0], mean)), min(mean + margin, max(bounds[1], mean))
    return Estimate(mean, low, high, seeds, sd=stdev(by_seed) if with_sd else None)


def p_value(values: Values, variants: list[str]) -> float | None:
    """Of a mean of 0, by a two-sided t-test."""
    if len(by_seed := _by_seed(values, variants)) < 2:
        return None
    error = stdev(by_seed) / math.sqrt(len(by_seed))
    if not error:
        return float(not fmean(by_seed))
    return float(2 * stdtr(len(by_seed) - 1, -abs(fmean(by_seed)) / error))


def paired_tests(
    pairs: Mapping[Key, Values], estimates: Mapping[Key, Estimate], variants: list[str]
) -> dict[Key, Estimate]:
    """The estimates of these differences, with p-values that are corrected for their number."""
    plain = {key: p for key, x in pairs.items() if (p := p_value(x, variants)) is not None}
    corrected = dict(zip(plain, holm(list(plain.values())), strict=True))
    return {key: replace(x, p=corrected.get(key)) for key, x in estimates.items()}


def holm(p_values: list[float]) -> list[float]:
    """Corrected so that the chance of any false claim among them stays at the level (Holm 1979)."""
    corrected, highest = [0.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[place])
        corrected[place] = min(highest, 1.0)
    return corrected
