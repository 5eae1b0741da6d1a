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
    cumulate,
    empty,
    multiply,
)
from gamrl_ray.models.kernel.lanes import (
    WIDTH,
    at_most,
    exp,
    inner,
    load,
    spread,
    store,
)
from gamrl_ray.models.kernel.twist import (
    NO_TWIST,
    Activations,
    Twist,
    activations_for,
    add_twist,
    nothing,
)
from gamrl_ray.models.stepping import LstmWeights, uniforms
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


class Tape(NamedTuple):
    """What a twist's gradient needs of a walk. Steps that the walk never reaches stay 0."""

    # `[row, step, sequence]`, where the last is the gradient of log π by the logits.
    features: Array = nothing(3)
    hidden: Array = nothing(3)
    errors: Array = nothing(3)
    # `[step, sequence]`, and `[step, sequence, order]`.
    log_probs: Array = nothing(2)
    states: Array = nothing(2, np.int64)
    rows: Array = nothing(3, np.int64)


NO_TAPE = Tape()


@inner
def _record(
    tape: Tape, own: Activations, step: int, first: int, logits: Array, cumulative: Array
) -> None:
    places = tape.states.size // WIDTH
    place = (step * tape.states.shape[1] + first) // WIDTH
    for row in range(len(tape.features)):
        store(tape.features, row * places + place, load(own.features, row))
    for row in range(len(tape.hidden)):
        store(tape.hidden, row * places + place, load(own.hidden, row))
    for row in range(len(tape.errors)):
        chance = exp(load(logits, row)) / load(cumulative, len(cumulative) - 1)
        # A chance that small would only slow the products down, as a denormal number.
        store(tape.errors, row * places + place, 0 - chance * at_most(1e-20, chance))
    for lane in range(WIDTH):
        tape.states[step, first + lane] = own.states[lane]
        for order in range(own.rows.shape[1]):
            tape.rows[step, first + lane, order] = own.rows[lane, order]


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


@njit(cache=True)
def _walk(
    network: _Network,
    twist: Twist,
    uniforms: Array,
    buffers: tuple[Array, Array, Array, Array, Array],
    own: Activations,
    tape: Tape,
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
                add_twist(twist, own, step, latest, states[len(states) - 1], logits)
            cumulate(logits, cumulative)
            if len(uniforms):
                mark = load(uniforms, first // WIDTH * steps + step) * load(cumulative, last)
                passed = spread(0)
                for each in range(last):
                    passed = passed + at_most(load(cumulative, each), mark)
                store(drawn, 0, passed)
            if len(tape.errors):
                _record(tape, own, step, first, logits, cumulative)
            running = 0
            for lane in range(min(WIDTH, n - first)):
                if step == 0 or latest[lane] != END:
                    if len(uniforms):
                        ids[first + lane, step] = np.int32(drawn[0, lane])
                    latest[lane] = chosen = ids[first + lane, step]
                    log_prob = logits[chosen, lane] - math.log(cumulative[last, lane])
                    totals[first + lane] += log_prob
                    if len(tape.errors):
                        tape.log_probs[step, first + lane] = log_prob
                        tape.errors[chosen, step, first + lane] += 1
                    running += chosen != END
            if not running:
                break


class KernelWalker:
    def __init__(self, weights: LstmWeights, twist: Twist = NO_TWIST) -> None:
        (first, first_bias), *upper = [[*map(as_array, layer)] for layer in weights.layers]
        self.weights, self.twist, self.units = weights, twist, (units := len(first) // 4)
        self.network = _Network(
            as_array(weights.embedding),
            by_gate(first),
            first_bias,
            np.array([by_gate(x) for x, _ in upper], np.float32).reshape(-1, units, 2 * units, 4),
            np.array([x[0] for _, x in upper], np.float32).reshape(-1, 4 * units),
            by_fours(as_array(weights.output)),
            as_array(weights.output_bias),
        )

    def _run(self, uniforms: Tensor, ids: Tensor, tape: Tape = NO_TAPE) -> Tensor:
        (count, inputs), units = self.network.embedding.shape, self.units
        states = empty(len(self.weights.layers), 2 * units + max(units, inputs))
        buffers = states, empty(4 * units), empty(count + 3), empty(count), empty(1)
        totals = torch.zeros(len(ids), dtype=torch.float64)
        own = activations_for(self.twist), tape
        _walk(
            self.network, self.twist, uniforms.numpy(), buffers, *own, ids.numpy(), totals.numpy()
        )
        return totals

    def sample(self, n: int, steps: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        ids = torch.zeros(n, steps, dtype=torch.int32)
        return ids.T, self._run(uniforms(generator, math.ceil(n / WIDTH), steps, WIDTH), ids)

    def score(self, ids: Tensor, tape: Tape = NO_TAPE) -> Tensor:
        # The kernel checks no bounds.
        if ids.numel() and not 0 <= ids.min() <= ids.max() < len(self.network.embedding):
            raise IndexError("a token is past the vocabulary")
        return self._run(torch.empty(0, 0, WIDTH), ids.T.int().contiguous(), tape)
