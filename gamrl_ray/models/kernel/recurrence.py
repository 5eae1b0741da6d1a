"""An LSTM layer over known inputs, with its gradient. A loss on it is ordinary PyTorch."""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from gamrl_ray.models.kernel.cell import (
    Array,
    advance,
    as_array,
    by_fours,
    by_gate,
    empty,
    multiply,
)
from gamrl_ray.models.kernel.lanes import WIDTH, inner, load, spread, store, tanh, total

# The weights' gradient is summed over this many steps at a time, which then stay in the cache.
STEPS_A_SUM = 32


@njit(cache=True)
def _forward(
    weights: Array, bias: Array, inputs: Array, states: Array, gates: Array, outputs: Array
) -> None:
    """`inputs` and `outputs` are `[row, step, sequence]`, and the others `[block, step, ...]`."""
    units, steps, blocks = len(weights), len(bias), len(states)
    for block in range(blocks):
        for row in range(2 * units):
            store(states[block, 0], row, 0)
        for step in range(steps):
            before, after, place = (
                states[block, step],
                states[block, step + 1],
                step * blocks + block,
            )
            for row in range(len(inputs)):
                store(before, 2 * units + row, load(inputs, row * steps * blocks + place))
            advance(weights, bias[step], before, after, gates[block, step])
            for unit in range(units):
                store(outputs, unit * steps * blocks + place, load(after, units + unit))


@inner
def _add_weight_gradient(states: Array, d_gates: Array, steps: int, d_weights: Array) -> None:
    units, rows = len(d_weights), states.shape[1]
    for unit in range(units):
        for k in range(rows - units):
            a = b = c = d = spread(0)
            for step in range(steps):
                x, at = load(states, step * rows + units + k), 4 * (unit * STEPS_A_SUM + step)
                a, b = a + x * load(d_gates, at), b + x * load(d_gates, at + 1)
                c, d = c + x * load(d_gates, at + 2), d + x * load(d_gates, at + 3)
            d_weights[unit, k, 0] += total(a)
            d_weights[unit, k, 1] += total(b)
            d_weights[unit, k, 2] += total(c)
            d_weights[unit, k, 3] += total(d)


@njit(cache=True)
def _backward(
    transposed: Array,
    states: Array,
    gates: Array,
    d_outputs: Array,
    scratch: tuple[Array, Array, Array, Array],
    gradients: tuple[Array, Array, Array],
) -> None:
    (d_cells, d_state, d_step, d_gates), (d_weights, d_bias, d_inputs) = scratch, gradients
    units, steps, blocks = len(d_weights), len(d_bias), len(states)
    for block in range(blocks):
        for unit in range(units):
            store(d_cells, unit, 0)
            store(d_state, unit, 0)
        for step in range(steps - 1, -1, -1):
            own, place, within = gates[block, step], step * blocks + block, step % STEPS_A_SUM
            for unit in range(units):
                admit, keep = load(own, 4 * unit), load(own, 4 * unit + 1)
                candidate, emit = load(own, 4 * unit + 2), load(own, 4 * unit + 3)
                d_hidden = load(d_state, unit) + load(d_outputs, unit * steps * blocks + place)
                shown, earlier = tanh(load(states[block, step + 1], unit)), states[block, step]
                d_cell = load(d_cells, unit) + d_hidden * emit * (1 - shown * shown)
                store(d_cells, unit, d_cell * keep)
                store(d_step, unit, d_cell * candidate * admit * (1 - admit))
                store(d_step, units + unit, d_cell * load(earlier, unit) * keep * (1 - keep))
                store(d_step, 2 * units + unit, d_cell * admit * (1 - candidate * candidate))
                store(d_step, 3 * units + unit, d_hidden * shown * emit * (1 - emit))
                for gate in range(4):
                    d_gate = load(d_step, gate * units + unit)
                    store(d_gates, 4 * (unit * STEPS_A_SUM + within) + gate, d_gate)
                    d_bias[step, gate * units + unit] += total(d_gate)
            multiply(transposed, d_step, 0, d_state)
            for row in range(len(d_inputs)):
                store(d_inputs, row * steps * blocks + place, load(d_state, units + row))
            if not within:
                count = min(STEPS_A_SUM, steps - step)
                _add_weight_gradient(states[block, step:], d_gates, count, d_weights)


def run_layer(weights: Array, bias: Array, inputs: Array) -> tuple[Array, Array, Array]:
    """The outputs, and the states and the gates that their gradient needs."""
    units, (rows, steps, n) = len(weights) // 4, inputs.shape
    states, gates = (
        empty(n // WIDTH, steps + 1, 2 * units + rows),
        empty(n // WIDTH, steps, 4 * units),
    )
    outputs = empty(units, steps, n // WIDTH).reshape(units, steps, n)
    _forward(by_gate(weights), bias, inputs, states, gates, outputs)
    return outputs, states, gates


def layer_gradients(
    weights: Array, states: Array, gates: Array, d_outputs: Array, for_inputs: bool
) -> tuple[Array, Array, Array]:
    """Of the weights, the bias and, if they are wanted, the inputs."""
    (units, steps, n), columns = d_outputs.shape, weights.shape[1]
    rows = (columns - units) * for_inputs
    transposed = by_fours(weights[:, : units + rows].T)
    sizes = units, 4 * len(transposed), 4 * units, 4 * units * STEPS_A_SUM
    shapes = (units, columns, 4), (steps, 4 * units), (rows, steps, n)
    d_weights, d_bias, d_inputs = gradients = tuple(np.zeros(x, np.float32) for x in shapes)
    _backward(transposed, states, gates, d_outputs, tuple(map(empty, sizes)), gradients)
    return d_weights.transpose(2, 0, 1).reshape(-1, columns), d_bias, d_inputs


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weights: Tensor, bias: Tensor, inputs: Tensor) -> Tensor:
        outputs, *kept = run_layer(*map(as_array, (weights, bias, inputs)))
        context.save_for_backward(weights, *map(torch.from_numpy, kept))
        return torch.from_numpy(outputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        weights, states, gates = map(as_array, context.saved_tensors)
        wanted = context.needs_input_grad[2]
        found = layer_gradients(weights, states, gates, as_array(d_outputs), wanted)
        d_weights, d_bias, d_inputs = map(torch.from_numpy, found)
        return d_weights, d_bias, d_inputs if wanted else None


def lstm_layer(weights: Tensor, bias: Tensor, inputs: Tensor) -> Tensor:
    """From `[input, step, sequence]` to `[unit, step, sequence]`, starting from zeros.

    `weights` is `[gate and unit, unit and then input]`, and `bias` is `[step, gate and unit]`.
    """
    if not (missing := -inputs.shape[2] % WIDTH):
        return _Layer.apply(weights, bias, inputs)
    return _Layer.apply(weights, bias, pad(inputs, (0, missing)))[..., :-missing]
