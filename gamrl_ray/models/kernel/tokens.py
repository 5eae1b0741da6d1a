"""A one-layer LSTM's log-probabilities of known tokens, as a single differentiable operation.

Around the recurrence, PyTorch would spend twice its time on a hundred tiny operations.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable

from gamrl_ray.models.kernel.cell import Array, as_array, cumulate, empty
from gamrl_ray.models.kernel.lanes import WIDTH, exp, load, spread, store, total
from gamrl_ray.models.kernel.recurrence import layer_gradients, run_layer
from gamrl_ray.sequences.batch import END


@njit(cache=True)
def _output(
    weight: Array, bias: Array, hidden: Array, ids: Array, errors: Array, cumulative: Array
) -> Array:
    """`errors` gets the gradient of each log-probability by its logits, as `[place, id, lane]`.

    Nothing is scored past the length of `bias`, since the end is forced there.
    """
    places, blocks = len(errors), ids.shape[1] // WIDTH
    log_probs, last = np.zeros(hidden.shape[1:], np.float32), len(weight) - 1
    for place in range(len(bias) * blocks):
        step, first, logits = place // blocks, place % blocks * WIDTH, errors[place]
        for each in range(len(weight)):
            logit = spread(bias[step, each])
            for unit in range(len(hidden)):
                logit = logit + load(hidden, unit * places + place) * weight[each, unit]
            store(logits, each, logit)
        cumulate(logits, cumulative)
        for lane in range(WIDTH):
            if step == 0 or ids[step, first + lane] != END:
                chosen = logits[ids[step + 1, first + lane], lane]
                log_probs[step, first + lane] = chosen - math.log(cumulative[last, lane])
        for each in range(len(weight)):
            store(logits, each, 0 - exp(load(logits, each)) / load(cumulative, last))
        for lane in range(WIDTH):
            logits[ids[step + 1, first + lane], lane] += 1
    return log_probs


@njit(cache=True)
def _output_gradients(
    weight: Array, hidden: Array, errors: Array, d_tokens: Array, d_hidden: Array, d_bias: Array
) -> Array:
    places, blocks = len(errors), hidden.shape[2] // WIDTH
    scored, d_weight = len(d_bias) * blocks, np.empty_like(weight)
    for unit in range(len(hidden)):
        for place in range(places):
            d_unit = spread(0)
            for each in range(len(weight) if place < scored else 0):
                d_unit = d_unit + load(errors, place * len(weight) + each) * weight[each, unit]
            store(d_hidden, unit * places + place, d_unit * load(d_tokens, place))
        for each in range(len(weight)):
            summed = spread(0)
            for place in range(scored):
                d_logit = load(errors, place * len(weight) + each) * load(d_tokens, place)
                summed = summed + d_logit * load(hidden, unit * places + place)
                if not unit:
                    d_bias[place // blocks, each] += total(d_logit)
            d_weight[each, unit] = total(summed)
    return d_weight


class TokenLogProbs(torch.autograd.Function):
    """From `Batch.packed` and the parameters to `[step, sequence]`. Inputs are one-hot."""

    @staticmethod
    def forward(context: Any, packed: Tensor, *parameters: Tensor) -> Tensor:
        tokens, positions, incoming, recurrent, *biases, weight, bias, by_position = map(
            as_array, parameters
        )
        (n, width), count = packed.shape, len(tokens)
        steps, padded = width + 1, n + -n % WIDTH
        ids = np.zeros((steps + 1, padded), np.int32)
        ids[1:-1, :n] = packed.numpy().T + 1
        # The kernel checks no bounds.
        if steps > len(positions) or not 0 <= ids.min() <= ids.max() < count:
            raise IndexError("a token is past the vocabulary or the length cap")
        weights = np.hstack([recurrent, incoming @ tokens.T])
        one_hot = (ids[:-1] == np.arange(count)[:, None, None]).astype(np.float32)
        # Unlike a matrix product, einsum never starts threads of its own.
        by_step = np.einsum("se,ge->sg", positions[:steps], incoming) + biases[0] + biases[1]
        hidden, *kept = run_layer(weights, by_step, one_hot)
        errors, scored = empty(steps * padded // WIDTH, count), by_position[:-1][:steps] + bias
        log_probs = _output(weight, scored, hidden, ids, errors, empty(count))
        context.save_for_backward(*parameters[:3], parameters[-3])
        context.kept = ids, weights, hidden, errors, *kept
        return torch.from_numpy(log_probs[:, :n])

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        tokens, positions, incoming, weight = map(as_array, context.saved_tensors)
        (ids, weights, hidden, errors, *kept), (steps, n) = context.kept, d_log_probs.shape
        d_tokens, units = np.zeros(hidden.shape[1:], np.float32), len(hidden)
        d_tokens[:, :n] = d_log_probs.numpy()
        d_tokens[1:] *= ids[1:-1] != END
        d_hidden = empty(hidden.size // WIDTH).reshape(hidden.shape)
        d_by_position = np.zeros((len(positions), len(tokens)), np.float32)
        scored = d_by_position[:-1][:steps]
        d_weight = _output_gradients(weight, hidden, errors, d_tokens, d_hidden, scored)
        d_weights, d_steps, _ = layer_gradients(weights, kept[0], kept[1], d_hidden, False)
        d_folded, d_positions = d_weights[:, units:], np.zeros_like(positions)
        d_positions[:steps] = np.einsum("sg,eg->se", d_steps, incoming.T.copy())
        d_incoming = d_folded @ tokens + np.einsum("sg,se->eg", d_steps, positions[:steps]).T
        gradients = d_folded.T @ incoming, d_positions, d_incoming, d_weights[:, :units].copy()
        gradients_after = d_steps.sum(0), d_steps.sum(0), d_weight, scored.sum(0), d_by_position
        return None, *map(torch.from_numpy, (*gradients, *gradients_after))
