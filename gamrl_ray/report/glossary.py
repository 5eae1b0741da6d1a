"""What each metric and symbol means, for a reader who has only the report."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from gamrl_ray.report.statistics import ANY, Bounds
from gamrl_ray.results.layout import Layout, Quantity

POSITIVE, SHARE = (0.0, math.inf), (0.0, 1.0)
# The kinds of feature that lie between 0 and 1, and those that count.
FLAGS = str.split("not contains starts ends regex dna rna word classifier fraction")
COUNTS = "count", "length", "length_squared"


@dataclass(frozen=True)
class Meaning:
    text: str = ""
    bounds: Bounds = ANY
    better: Literal["lower", "higher", None] = None


# By the first of these that a metric's name starts with.
METRICS = {
    "kl_error": Meaning("how precisely one run's KL is known", POSITIVE),
    "kl_from_prior": Meaning("how far π has moved from r", POSITIVE),
    "kl_own_target": Meaning("KL from a target that the algorithm has itself moved", POSITIVE),
    "kl_unseen": Meaning("KL(p‖π) on prompts that training never saw", POSITIVE, "lower"),
    "kl_reverse": Meaning(
        "the distance from p that RL descends, which is 0 at p", POSITIVE, "lower"
    ),
    "kl_target_from_prior": Meaning("how far p lies from r", POSITIVE),
    "kl_best_of": Meaning("a bound on how far best-of-n lies from r", POSITIVE),
    "penalised_reward": Meaning("the mean reward, less β times KL(π‖r)", ANY, "higher"),
    "reward": Meaning("the mean reward", ANY, "higher"),
    "corrected_": Meaning("the cost of one sample within a total variation of 0.05 of p", POSITIVE),
    "rejection_draws": Meaning("the prior's draws for one such sample", POSITIVE),
    "kl": Meaning("the distance from the target p, which is 0 at p", POSITIVE, "lower"),
    "tvd": Meaning("the share of the mass that is misplaced", SHARE, "lower"),
    "ce_validation": Meaning("cross-entropy on validation data", POSITIVE, "lower"),
    "ce_target": Meaning("cross-entropy on a sample of p", POSITIVE, "lower"),
    "ce_": Meaning("cross-entropy on test data", POSITIVE, "lower"),
    "freq_": Meaning("the share of samples that have the motif, best at the truth's", SHARE),
    "moment_": Meaning("the feature's mean, best at the GAM's"),
    "distinct_": Meaning("the share of the samples' word n-grams that are distinct", SHARE),
    "distinct": Meaning("the share of samples that are distinct; near 0, π has collapsed", SHARE),
    "self_bleu": Meaning("how alike the samples are, from 0 to 100", (0.0, 100.0)),
    "copied": Meaning("the share of samples that are training sequences", SHARE),
    "novel": Meaning("the share of samples that the data file lacks", SHARE),
    "log_z": Meaning("the logarithm of the energy's total mass"),
    "energy_evaluations": Meaning("the sequences that training scored", POSITIVE, "lower"),
    "train_seconds": Meaning("the time to train the policy", POSITIVE, "lower"),
    "cpu_seconds": Meaning("of a run's training and evaluation", POSITIVE, "lower"),
    "automaton_states": Meaning("of the automata that a twist started from", POSITIVE),
    "bleu_": Meaning("corpus BLEU on test data", (0.0, 100.0), "higher"),
    "gain": Meaning("the average reward a step", ANY, "higher"),
    "gap": Meaning("the optimal gain, less the policy's", POSITIVE, "lower"),
    "entropy": Meaning("in nats", POSITIVE),
    "gradient_variance": Meaning("of one update, summed over the weights", POSITIVE, "lower"),
}
# Each is defined wherever one of its words is found.
SYMBOLS = {
    "dpg dpg_off": "dpg_off, or dpg: off-policy distributional policy gradient",
    "distill": "distill: maximum likelihood on exact samples of p",
    "d0 d1 d2 d3": (
        "m and d0 to d3: features that are 1 where their pattern is absent, as published. So a "
        "mean of 0 for m says that every string has the motif. d0's pattern is a first bit of 1, "
        "and those of d1 to d3 are distractors"
    ),
    "CE": "CE: cross-entropy in nats a token; lower is better",
    "H": "H: the true entropy, which is the lowest CE possible",
    "freq": "freq: the share of samples that have the motif",
    "KL": "KL(a‖b): the Kullback-Leibler divergence of b from a, in nats a sequence",
    "ESS": "ESS: the effective sample size of a weighted sample",
    "GAM energy": (
        "the energy P: what the target p is proportional to. As a GAM (global autoregressive "
        "model) it is r(x) · exp⟨λ, φ(x)⟩, for features φ with weights λ"
    ),
    "λ": "λ: the features' weights in the GAM",
    "π": "π: the trained policy, which samples in place of p",
    "p": "p: the target distribution",
    "r": "r: the prior, an autoregressive model",
    "D": "D: the training data, and |D| its number of sequences",
    "lr": "lr: the learning rate",
    "swap swaps swap_test swap_interval swap_margin": (
        "swap: π replaces the distribution that training samples from, if it passes a test"
    ),
    "pruned": "pruned: stopped early, for falling behind the cell's earlier trials",
    "cell cells": "cell: one value on each axis, such as the size and the algorithm",
    "trial trials": "trial: one setting that the search tried",
}


def meaning_of(metric: str, layout: Layout) -> Meaning:
    if metric == layout.objective.metric:
        return Meaning("", _listed(metric).bounds, "lower" if layout.minimise else "higher")
    return _listed(metric)


def _listed(metric: str) -> Meaning:
    found = next((x for start, x in METRICS.items() if metric.startswith(start)), Meaning())
    kind = metric.split(":")[1] if ":" in metric else None
    bounds = SHARE if kind in FLAGS else POSITIVE if kind in COUNTS else found.bounds
    return replace(found, bounds=bounds)


def ratio_bounds(top: str, bottom: str) -> Bounds:
    return POSITIVE if _listed(top).bounds[0] == _listed(bottom).bounds[0] == 0 else ANY


def bounds_of(quantity: Quantity) -> Bounds:
    if quantity.over:
        return ratio_bounds(quantity.metric, quantity.over)
    return _listed(quantity.metric).bounds


def difference_bounds(quantity: Quantity) -> Bounds:
    low, high = bounds_of(quantity)
    return low - high, high - low


def described(quantity: Quantity, layout: Layout) -> list[str]:
    meaning = meaning_of(quantity.metric, layout)
    parts = [*filter(None, [meaning.text, meaning.better and f"{meaning.better} is better"])]
    return [f"{quantity.label}: {'; '.join(parts)}"] if parts else []


def symbols_in(texts: Iterable[str]) -> list[str]:
    """The definitions that these texts need, and that those need in turn."""
    words: set[str] = set()
    text, found = " ".join(texts), list[str]()
    while not words >= (seen := set(re.findall(r"\w+", " ".join([text, *found])))):
        words |= seen
        found = [meaning for keys, meaning in SYMBOLS.items() if words & set(keys.split())]
    return found
