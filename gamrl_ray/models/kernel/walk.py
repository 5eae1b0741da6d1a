"""Sampling and scoring in one walk: a block of sequences stays in the cache from start to end."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from gamrl_ray.models.kernel.cell import (
    Array,
    advance,
    as_array,
    by_fours,
    by_gate,
    multiply,
    zeros,
)
from gamrl_ray.models.kernel.lanes import (
    FURTHEST,
    WIDTH,
    at_most,
    exp,
    greater,
    inner,
    load,
    spread,
    store,
)
from gamrl_ray.models.kernel.twist import NO_TWIST, Twist, add_twist, twist_buffers
from gamrl_ray.models.stepping import LstmWeights
from gamrl_ray.sequences.batch import END


class _Network(NamedTuple):
    # `[id, input]`
    embedding: Array
    # The first layer has a bias for each step, and the others are stacked.
    first: Array
    first_bias: Array
    upper: Array
    upper_bias: Array
    output: Array
    # `[step, id]`
    output_bias: Array


@inner
def _logits(
    network: _Network, step: int, ids: Array, states: Array, gates: Array, logits: Array
) -> None:
    units = len(network.first)
    for lane in range(WIDTH):
        for row in range(network.embedding.shape[1]):
            states[0, 2 * units + row, lane] = network.embedding[ids[lane], row]
    for layer in range(len(states)):
        weights, bias = network.first, network.first_bias[step]
        if layer:
            weights, bias = network.upper[layer - 1], network.upper_bias[layer - 1]
            for unit in range(units):
                store(states[layer], 2 * units + unit, load(states[layer - 1], units + unit))
        advance(weights, bias, states[layer], states[layer], gates)
    multiply(network.output, states[len(states) - 1], units, logits)
    for each in range(network.output_bias.shape[1]):
        store(logits, each, load(logits, each) + network.output_bias[step, each])


@inner
def _cumulate(logits: Array, cumulative: Array) -> None:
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


@njit(cache=True)
def _walk(
    network: _Network,
    twist: Twist,
    uniforms: Array,
    buffers: tuple[Array, Array, Array, Array, Array],
    own_buffers: tuple[Array, Array, Array, Array],
    ids: Array,
    totals: Array,
) -> None:
    """`ids` is `[sequence, step]`. With `uniforms` they are drawn, and otherwise only scored."""
    (states, gates, logits, cumulative, drawn), (n, steps) = buffers, ids.shape
    latest, last = np.zeros(WIDTH, np.int32), len(cumulative) - 1
    for first in range(0, n, WIDTH):
        for row in range(states.size // WIDTH):
            store(states, row, 0)
        for lane in range(WIDTH):
            latest[lane] = END
        for step in range(steps):
            _logits(network, step, latest, states, gates, logits)
            if len(twist.moves):
                add_twist(twist, own_buffers, step, latest, states[len(states) - 1], logits)
            _cumulate(logits, cumulative)
            if len(uniforms):
                mark = load(uniforms, first // WIDTH * steps + step) * load(cumulative, last)
                passed = spread(0)
                for each in range(last):
                    passed = passed + at_most(load(cumulative, each), mark)
                store(drawn, 0, passed)
            running = 0
            for lane in range(min(WIDTH, n - first)):
                if step == 0 or latest[lane] != END:
                    if len(uniforms):
                        ids[first + lane, step] = np.int32(drawn[0, lane])
                    latest[lane] = chosen = ids[first + lane, step]
                    totals[first + lane] += logits[chosen, lane] - math.log(cumulative[last, lane])
                    running += chosen != END
            if not running:
                break


class KernelWalker:
    def __init__(self, weights: LstmWeights, twist: Twist = NO_TWIST) -> None:
        (first, first_bias), *upper = weights.layers
        self.weights, self.twist, self.units = weights, twist, (units := len(first) // 4)
        self.network = _Network(
            as_array(weights.embedding),
            by_gate(first),
            as_array(first_bias),
            np.array([by_gate(x) for x, _ in upper], np.float32).reshape(-1, units, 2 * units, 4),
            np.array([as_array(x[0]) for _, x in upper], np.float32).reshape(-1, 4 * units),
            by_fours(weights.output),
            as_array(weights.output_bias),
        )

    def _run(self, uniforms: Tensor, ids: Tensor) -> Tensor:
        (count, inputs), units = self.network.embedding.shape, self.units
        states = zeros(len(self.weights.layers), 2 * units + max(units, inputs))
        buffers = states, zeros(4 * units), zeros(count + 3), zeros(count), zeros(1)
        totals = torch.zeros(len(ids), dtype=torch.float64)
        own = twist_buffers(self.twist)
        _walk(self.network, self.twist, uniforms.numpy(), buffers, own, ids.numpy(), totals.numpy())
        return totals

    def sample(self, n: int, steps: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        uniforms = torch.rand(math.ceil(n / WIDTH), steps, WIDTH, generator=generator)
        ids = torch.zeros(n, steps, dtype=torch.int32)
        return ids.T, self._run(uniforms, ids)

    def score(self, ids: Tensor) -> Tensor:
        # The kernel checks no bounds.
        if ids.numel() and not 0 <= ids.min() <= ids.max() < len(self.network.embedding):
            raise IndexError("a token is past the vocabulary")
        return self._run(torch.empty(0, 0, WIDTH), ids.T.int().contiguous())
