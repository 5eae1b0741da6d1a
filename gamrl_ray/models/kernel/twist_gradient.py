"""A twisted policy's log-probabilities of known tokens, as a single differentiable operation."""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable

from gamrl_ray.models.kernel.cell import Array
from gamrl_ray.models.kernel.lanes import WIDTH
from gamrl_ray.models.kernel.twist import nothing
from gamrl_ray.models.kernel.walk import KernelWalker, Tape
from gamrl_ray.models.twists.heads import DenseHead
from gamrl_ray.models.twists.memory import UNITS


@njit(cache=True)
def _add_memory_gradient(
    remembered: Array, d_remembered: Array, rows: Array, d_table: Array
) -> None:
    """A greatest value's gradient waits, going backwards, for the step that set it."""
    steps, n, orders = rows.shape
    waiting, due = np.zeros((n, UNITS), np.float32), np.zeros(UNITS, np.float32)
    for step in range(steps - 1, -1, -1):
        for each in range(n):
            for unit in range(UNITS):
                summed = waiting[each, unit] + d_remembered[unit, step, each]
                is_kept = step > 0 and unit >= UNITS // 2
                is_kept = (
                    is_kept and remembered[unit, step, each] == remembered[unit, step - 1, each]
                )
                waiting[each, unit], due[unit] = summed * is_kept, summed * (not is_kept)
            for order in range(orders):
                row = d_table[rows[step, each, order]]
                for unit in range(UNITS):
                    row[unit] += due[unit]


class _TwistTokens(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, walker: KernelWalker, ids: Tensor, *parameters: Tensor) -> Tensor:
        (weight, _, by_position, _, output, *_), n = parameters, ids.shape[1]
        shape, scored = (len(ids), n + -n % WIDTH), ids[: len(by_position) - 1]
        features, hidden, errors = (
            np.zeros((rows, *shape), np.float32) for rows in (*weight.shape[::-1], len(output))
        )
        rows = np.zeros((*shape, len(walker.twist.reach)), np.int64)
        tape = Tape(
            features, hidden, errors, np.zeros(shape, np.float32), np.zeros(shape, np.int64), rows
        )
        walker.score(scored, tape)
        context.tape, context.ids = tape._replace(log_probs=nothing(2)), ids
        context.save_for_backward(*parameters)
        return torch.from_numpy(tape.log_probs[:, :n])

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_tokens: Tensor) -> tuple[Tensor | None, ...]:
        (weight, _, by_position, by_state, output, *table), tape = (
            context.saved_tensors,
            context.tape,
        )
        features, hidden, errors = (torch.from_numpy(each).flatten(1) for each in tape[:3])
        (steps, n), scale = d_tokens.shape, np.zeros(tape.states.shape, np.float32)
        scale[:, :n] = d_tokens.numpy()
        scale[1:, :n] *= context.ids.numpy()[:-1] != 0
        d_learned = errors * torch.from_numpy(scale.ravel())
        d_hidden = (output.T @ d_learned).mul_(hidden.sign())
        d_position, d_state = torch.zeros_like(by_position), torch.zeros_like(by_state)
        d_position[:steps] = d_hidden.view(len(hidden), steps, -1).sum(2).T
        d_bias = d_position.sum(0)
        if len(by_state) > 1:
            d_state.index_add_(0, torch.from_numpy(tape.states.ravel()), d_hidden.T.contiguous())
        else:
            d_state += d_bias
        d_table = [torch.zeros_like(each) for each in table]
        for each in d_table:
            d_remembered = (weight[:, -UNITS:].T @ d_hidden).view(UNITS, steps, -1).numpy()
            _add_memory_gradient(tape.features[-UNITS:], d_remembered, tape.rows, each.numpy())
        gradients = d_hidden @ features.T, d_bias, d_position, d_state, d_learned @ hidden.T
        return None, None, *gradients, *d_table


def twist_tokens(walker: KernelWalker, head: DenseHead, targets: Tensor) -> Tensor:
    """From the ids `[step, sequence]` to their log π, which is 0 after a sequence's end."""
    own = head.hidden.weight, head.hidden.bias, head.by_position, head.by_state, head.output
    return _TwistTokens.apply(walker, targets, *own, *([head.memory.table] if head.memory else []))
