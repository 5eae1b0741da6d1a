"""Features and weights of the conditional GAM, P(y|x) = r(y|x) · exp⟨λ(x), φ(y; x)⟩."""

import functools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from gamrl_ray.energy.moments import FeatureCounts, solve_by_snis
from gamrl_ray.energy.target import Term
from gamrl_ray.features.feature import Feature, on_device_of
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.tasks.bleu.subwords import Subwords

RIDGE = 1e-4
TYPICAL_WORDS = 10


def _length_ratio(output: str, source: str) -> float:
    return len(output) / len(source)


def _numbers_copied(output: str, source: str) -> float:
    return float(sorted(re.findall(r"\d+", output)) == sorted(re.findall(r"\d+", source)))


def _repetition(output: str, source: str) -> float:
    words = output.lower().split()
    return 1 - len(set(words)) / len(words) if words else 0.0


FEATURES: dict[str, Callable[[str, str], float]] = {
    "length_ratio": _length_ratio,
    "length_ratio_squared": lambda output, source: _length_ratio(output, source) ** 2,
    "numbers_copied": _numbers_copied,
    "repetition": _repetition,
}


def conditional_terms(
    names: Sequence[str], by_length: bool, subwords: Subwords
) -> tuple[Term, ...]:
    """With weights of 0, for batches whose contexts are the sources.

    With `by_length`, λ(x) is linear in the log of the source's length: each feature comes again,
    multiplied by that.
    """
    # All the features read one batch in turn, so it is decoded once.
    decode = functools.lru_cache(maxsize=1)(subwords.decode)

    def term(name: str, is_slope: bool) -> Term:
        def value(output: str, source: str) -> float:
            factor = math.log(len(source.split()) / TYPICAL_WORDS) if is_slope else 1
            return FEATURES[name](output, source) * factor

        def measure(batch: Batch) -> Tensor:
            return on_device_of(batch, list(map(value, decode(batch), batch.context_texts())))

        return Term(name + " × log length" * is_slope, Feature(measure, span=None), 0.0)

    return tuple(term(name, slope) for slope in (False, True)[: 1 + by_length] for name in names)


def fit_weights(references: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """From φ of the references' `[pair, weight]` and of the prior's `[pair, sample, weight]`.

    Maximises the chance of picking each reference out from its source's samples (ranking NCE, Ma
    and Collins 2018). That is consistent with few samples, which a plug-in Z(x) is not.
    """
    gaps = np.concatenate([references[:, None], samples], 1) - references[:, None]

    pairs, candidates, weights = gaps.shape
    sources = np.arange(pairs).repeat(candidates)
    counts = FeatureCounts(gaps.reshape(-1, weights), np.ones(len(sources)), contexts=sources)
    return solve_by_snis(counts, np.full(weights, RIDGE))
