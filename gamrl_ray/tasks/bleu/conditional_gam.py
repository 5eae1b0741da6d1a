"""Features and weights of the conditional GAM, P(y|x) = r(y|x) · exp⟨λ(x), φ(y; x)⟩."""

import functools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from gamrl_ray.features.specs import Feature, on_device_of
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


def conditional_features(
    names: Sequence[str], by_length: bool, subwords: Subwords
) -> tuple[Feature, ...]:
    """Of batches whose context has pairs for details.

    With `by_length`, λ(x) is linear in the log of the source's length: each feature comes again,
    multiplied by that.
    """
    texts = functools.lru_cache(maxsize=1)(subwords.with_pairs)

    def feature(name: str, is_slope: bool) -> Feature:
        def value(output: str, source: str) -> float:
            factor = math.log(len(source.split()) / TYPICAL_WORDS) if is_slope else 1
            return FEATURES[name](output, source) * factor

        return Feature(
            lambda batch: on_device_of(batch, [value(y, x) for y, (x, _) in texts(batch)]), None
        )

    return tuple(feature(name, slope) for slope in (False, True)[: 1 + by_length] for name in names)


def fit_weights(references: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """From φ of the references' `[pair, weight]` and of the prior's `[pair, sample, weight]`.

    Maximises the chance of picking each reference out from its source's samples (ranking NCE, Ma
    and Collins 2018). That is consistent with few samples, which a plug-in Z(x) is not.
    """
    gaps = np.concatenate([references[:, None], samples], 1) - references[:, None]

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = gaps @ weights
        gradient = np.einsum("ps,psw->w", softmax(scores, 1), gaps) / len(gaps)
        loss = logsumexp(scores, 1).mean() + RIDGE * (weights @ weights) / 2
        return float(loss), gradient + RIDGE * weights

    start = np.zeros(gaps.shape[2])
    return np.asarray(minimize(loss_and_gradient, start, jac=True, method="BFGS", tol=1e-8).x)
