"""One step of an LSTM layer for a block of sequences.

Every buffer is `[row, lane]`, and is addressed by its first row. Weights are `[group, input, 4]`:
a group is four outputs that are summed side by side, such as a unit's four gates.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor

from gamrl_ray.models.kernel.lanes import (
    FURTHEST,
    WIDTH,
    at_most,
    exp,
    greater,
    inner,
    load,
    sigmoid,
    spread,
    store,
    tanh,
)

Array = np.ndarray
LINE_FLOATS = 16


def as_array(values: Tensor) -> Array:
    return values.detach().contiguous().numpy()


def empty(*rows: int) -> Array:
    """It starts on a cache line, or every load of lanes would straddle two."""
    size = math.prod(rows) * WIDTH
    floats = np.empty(size + LINE_FLOATS, np.float32)
    skipped = -floats.__array_interface__["data"][0] // 4 % LINE_FLOATS
    return floats[skipped : skipped + size].reshape(*rows, WIDTH)


def by_gate(weights: Array) -> Array:
    """From PyTorch's `[gate and unit, input]`."""
    return weights.reshape(4, len(weights) // 4, -1).transpose(1, 2, 0).copy()


def by_fours(weights: Array) -> Array:
    """From `[output, input]`, with outputs of 0 to fill the last group."""
    filled = np.zeros((len(weights) + -len(weights) % 4, weights.shape[1]), np.float32)
    filled[: len(weights)] = weights
    return filled.reshape(-1, 4, weights.shape[1]).transpose(0, 2, 1).copy()


@inner
def product(weights: Array, group: int, inputs: Array, first: int) -> Any:
    a = b = c = d = spread(0)
    for k in range(weights.shape[1]):
        x = load(inputs, first + k)
        a, b = a + x * weights[group, k, 0], b + x * weights[group, k, 1]
        c, d = c + x * weights[group, k, 2], d + x * weights[group, k, 3]
    return a, b, c, d


@inner
def multiply(weights: Array, inputs: Array, first: int, outputs: Array) -> None:
    for group in range(len(weights)):
        a, b, c, d = product(weights, group, inputs, first)
        store(outputs, 4 * group, a)
        store(outputs, 4 * group + 1, b)
        store(outputs, 4 * group + 2, c)
        store(outputs, 4 * group + 3, d)


@inner
def advance(weights: Array, bias: Array, before: Array, after: Array, gates: Array) -> None:
    """A state's rows are the cells, the hidden units and then the inputs. The two may be one.

    `bias` is `[gate and unit]`, and `gates` gets each unit's four, after their activation.
    """
    units = len(weights)
    for unit in range(units):
        admit, keep, candidate, emit = product(weights, unit, before, units)
        admit, keep = sigmoid(admit + bias[unit]), sigmoid(keep + bias[units + unit])
        candidate = tanh(candidate + bias[2 * units + unit])
        store(gates, 4 * unit, admit)
        store(gates, 4 * unit + 1, keep)
        store(gates, 4 * unit + 2, candidate)
        store(gates, 4 * unit + 3, sigmoid(emit + bias[3 * units + unit]))
        store(after, unit, keep * load(before, unit) + admit * candidate)
    for unit in range(units):
        store(after, units + unit, load(gates, 4 * unit + 3) * tanh(load(after, unit)))


@inner
def cumulate(logits: Array, cumulative: Array) -> None:
    """The logits lose their maximum, and `cumulative` sums their exponentials."""
    top, mass = load(logits, 0), spread(0)
    for each in range(len(cumulative)):
        top = greater(load(logits, each), top)
    for each in range(len(cumulative)):
        logit = load(logits, each) - top
        # What is ruled out must get no mass at all, or a uniform of 0 would draw it.
        mass = mass + exp(logit) * at_most(-FURTHEST, logit)
        store(logits, each, logit)
        store(cumulative, each, mass)
