"""The conditional GAM, P(y|x) = r(y|x) · exp⟨λ(x), φ(y; x)⟩."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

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


@dataclass(frozen=True)
class Tilt:
    """⟨λ(x), φ(y; x)⟩, where λ(x) is constant or linear in the log of the source's length."""

    features: Sequence[str]
    by_length: bool
    # One for each feature, and then, by length, one slope for each.
    weights: Sequence[float] = ()

    def values(self, outputs: Sequence[str], sources: Sequence[str]) -> np.ndarray:
        """φ as `[output, feature]`."""
        pairs = zip(outputs, sources, strict=True)
        return np.array([[FEATURES[name](y, x) for name in self.features] for y, x in pairs])

    def design(self, outputs: Sequence[str], sources: Sequence[str]) -> np.ndarray:
        """What the weights multiply."""
        values = self.values(outputs, sources)
        if not self.by_length:
            return values
        log_lengths = np.array([[math.log(len(x.split()) / TYPICAL_WORDS)] for x in sources])
        return np.hstack([values, values * log_lengths])

    def __call__(self, outputs: Sequence[str], sources: Sequence[str]) -> np.ndarray:
        return np.asarray(self.design(outputs, sources) @ np.array(self.weights))


def fit_weights(references: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """From the design of `[pair, weight]` and of the prior's `[pair, sample, weight]`.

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
