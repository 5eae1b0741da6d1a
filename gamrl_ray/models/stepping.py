"""Sampling and scoring without gradients, a token at a time, laid out for speed.

States are `[unit, sequence]`, so each gate is one contiguous block. A step is one matrix product
with `[hidden / 2, input, 1]`, then one sigmoid over all gates: since tanh(x) = 2σ(2x) - 1, the
factors of two can move into the weights. Buffers therefore hold half the hidden state and twice
the cell state.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gamrl_ray.models.devices import Batching
from gamrl_ray.sequences.batch import END, Batch

if TYPE_CHECKING:
    from gamrl_ray.models.network import Network

# Above this share of distinct prefixes, copying states costs more than sharing them saves.
WORTH_SHARING = 0.7


class _Layer:
    def __init__(self, recurrent: Tensor, incoming: Tensor, bias: Tensor) -> None:
        self.units = recurrent.shape[1]
        self.gate_scale = torch.ones_like(bias)
        self.gate_scale[2 * self.units : 3 * self.units] = 2
        weights = torch.cat([2 * recurrent, incoming, bias[:, None]], 1)
        self.weights = weights * self.gate_scale[:, None]
        self.bias = self.weights[:, -1]

    def reset(self, columns: int) -> None:
        zeros = self.weights.new_zeros(self.units, columns)
        self._allocate(zeros)
        self.hidden.zero_()

    def select(self, columns: Tensor) -> None:
        hidden, index = self.hidden, columns.expand(self.units, -1)
        self._allocate(self.cell.gather(1, index))
        torch.gather(hidden, 1, index, out=self.hidden)

    def _allocate(self, cell: Tensor) -> None:
        self.cell = cell
        self.state = cell.new_empty(self.weights.shape[1], cell.shape[1])
        self.state[-1] = 1
        self.hidden, self.input = self.state[: self.units], self.state[self.units : -1]
        self.gates = cell.new_empty(4 * self.units, cell.shape[1])
        self.each_gate = self.gates.chunk(4)

    def step(self) -> Tensor:
        torch.mm(self.weights, self.state, out=self.gates).sigmoid_()
        admit, keep, candidate, emit = self.each_gate
        self.cell.mul_(keep).addcmul_(admit, candidate, value=4).sub_(admit, alpha=2)
        return torch.sigmoid(self.cell, out=self.hidden).mul_(emit).sub_(emit, alpha=0.5)


class Stepper:
    """A snapshot of a network's weights that samples and scores one chunk at a time."""

    def __init__(self, network: "Network", batching: Batching) -> None:
        self.max_length, self.batching = network.max_length, batching
        self.embedding = network.token_embedding.T.contiguous()
        self.one_hot = self.embedding.shape[1] <= len(self.embedding)
        (incoming, recurrent, *biases), *upper = network.lstm.all_weights
        bias = biases[0] + biases[1]
        folded = incoming @ self.embedding if self.one_hot else incoming
        self.layers = [_Layer(recurrent, folded, bias)]
        self.layers += [_Layer(own, 2 * below, b1 + b2) for below, own, b1, b2 in upper]
        by_position = network.position_embedding @ incoming.T + bias
        self.gate_bias = by_position * self.layers[0].gate_scale
        self.output = 2 * network.output.weight
        self.position_bias, self.output_bias = network.position_bias, network.output.bias

    def score(self, batch: Batch) -> Tensor:
        _, targets, _ = batch.trimmed().teacher_forcing()
        steps = min(len(targets), self.max_length)
        return self._walk(len(batch), steps, lambda step, _: targets[step])[1]

    def sample(self, n: int, generator: torch.Generator) -> tuple[Batch, Tensor]:
        ids, scores = self._walk(
            n, self.max_length, lambda _, log_probs: _categorical(log_probs, generator)
        )
        return Batch.from_ids(ids).pack(len(self.output) - 1).trimmed(), scores

    def _walk(
        self, n: int, steps: int, choose: Callable[[int, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Extend `n` sequences by the ids that `choose(step, log_probs)` picks.

        Sequences with the same prefix may share a column of state while that pays.
        """
        device, batching = self.output.device, self.batching
        ids = torch.empty(steps, n, dtype=torch.long, device=device)
        total = torch.zeros(n, dtype=torch.float64, device=device)
        running = torch.ones(n, dtype=torch.long, device=device)
        column = torch.zeros_like(running) if batching.shares_prefixes and n >= 512 else None
        previous = running.new_full((n if column is None else 1,), END)
        for layer in self.layers:
            layer.reset(len(previous))
        for step in range(steps):
            log_probs = self._next_log_probs(step, previous)
            if column is not None:
                log_probs = log_probs.gather(1, column.expand(len(log_probs), -1))
            previous = torch.mul(choose(step, log_probs), running, out=ids[step])
            total += log_probs.gather(0, previous[None])[0].mul_(running)
            running = previous.clamp(max=1)
            if (step + 1) % batching.steps_between_end_checks == 0 and not running.sum():
                break
            if column is not None:
                column, previous = self._branch(column * running, previous)
        return ids[: step + 1], total

    def _branch(self, column: Tensor, chosen: Tensor) -> tuple[Tensor | None, Tensor]:
        """Give each distinct extended prefix a column. Returns the columns and their last ids."""
        ids = len(self.output)
        keys = column * ids + chosen
        used = torch.bincount(keys).clamp_(max=1)
        distinct = used.nonzero()[:, 0]
        sharing = len(distinct) <= WORTH_SHARING * len(keys)
        for layer in self.layers:
            layer.select(distinct // ids if sharing else column)
        return (used.cumsum(0).take(keys) - 1, distinct % ids) if sharing else (None, chosen)

    def _next_log_probs(self, position: int, previous: Tensor) -> Tensor:
        first = self.layers[0]
        first.bias.copy_(self.gate_bias[position])
        if self.one_hot:
            first.input.zero_().scatter_(0, previous[None], 1.0)
        else:
            torch.gather(self.embedding, 1, previous.expand_as(first.input), out=first.input)
        hidden = first.step()
        for layer in self.layers[1:]:
            layer.input.copy_(hidden)
            hidden = layer.step()
        bias = self.position_bias[position] + self.output_bias
        return torch.addmm(bias[:, None], self.output, hidden).log_softmax(0)


def _categorical(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """One id a column, by inverting the cumulative distribution."""
    cumulative = log_probs.exp()
    if len(cumulative) > 32:
        cumulative.cumsum_(0)
    else:  # cumsum is slow down a short first axis; a triangular product is not
        cumulative = cumulative.new_ones(len(cumulative), len(cumulative)).tril_() @ cumulative
    uniform = torch.rand(cumulative.shape[1], generator=generator, device=cumulative.device)
    return cumulative[:-1].le_(uniform.mul_(cumulative[-1])).sum(0).long()
