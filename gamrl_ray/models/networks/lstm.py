"""The LSTM, with a stepper that is laid out for speed.

States are `[unit, sequence]`, so each gate is one contiguous block. A step is one matrix product
with `[hidden / 2, input, 1]`, then one sigmoid over all gates: since tanh(x) = 2σ(2x) - 1, the
factors of two can move into the weights. Buffers therefore hold half the hidden state and twice
the cell state.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from gamrl_ray.models.network import Network
from gamrl_ray.sequences.batch import Context


class Lstm(Network):
    kind = "lstm"
    token_embedding: Tensor
    position_embedding: Tensor

    def build(self) -> None:
        shape, ids, steps = self.architecture, self.symbols + 1, self.max_length + 1
        width = shape.embedding if shape.positional else ids
        tokens, positions = (torch.randn,) * 2 if shape.positional else (torch.eye, torch.zeros)
        self.add_table("token_embedding", tokens(ids, width))
        self.add_table("position_embedding", positions(steps, width))
        between_layers = shape.dropout if shape.layers > 1 else 0.0
        self.lstm = nn.LSTM(width, shape.hidden, shape.layers, dropout=between_layers)

    def features(self, inputs: Tensor) -> Tensor:
        embedded = nn.functional.embedding(inputs, self.token_embedding)
        return self.lstm(self.dropout(embedded + self.position_embedding[: len(inputs), None]))[0]

    def stepper(self) -> "_Stepper":
        return _Stepper(self)

    @torch.no_grad()
    def start_with_long_memory(self) -> Self:
        """Spread the units' memory spans up to the length cap (Tallec and Ollivier 2018).

        PyTorch's own start halves each state at every step, which hides distant dependencies.
        """
        spans = torch.linspace(0, math.log(self.max_length), self.architecture.hidden)
        for _, _, bias, _ in self.lstm.all_weights:
            admit, keep, _, _ = bias.chunk(4)
            keep += spans.to(self.device)
            admit -= spans.to(self.device)
        return self

    def start_without_positions(self) -> Self:
        self.position_embedding.data.zero_()
        return self


class _Layer:
    def __init__(self, weights: Tensor, cell: Tensor) -> None:
        self.weights, self.cell, units = weights, cell, len(cell)
        self.state = cell.new_empty(weights.shape[1], cell.shape[1])
        self.state[-1] = 1
        self.hidden, self.input = self.state[:units], self.state[units:-1]
        self.gates = cell.new_empty(4 * units, cell.shape[1])
        self.each_gate = self.gates.chunk(4)

    def select(self, columns: Tensor) -> "_Layer":
        index = columns.expand(len(self.cell), -1)
        selected = _Layer(self.weights, self.cell.gather(1, index))
        torch.gather(self.hidden, 1, index, out=selected.hidden)
        return selected

    def step(self) -> Tensor:
        torch.mm(self.weights, self.state, out=self.gates).sigmoid_()
        admit, keep, candidate, emit = self.each_gate
        self.cell.mul_(keep).addcmul_(admit, candidate, value=4).sub_(admit, alpha=2)
        return torch.sigmoid(self.cell, out=self.hidden).mul_(emit).sub_(emit, alpha=0.5)


@dataclass
class _State:
    layers: list[_Layer]
    position: int = 0


class _Stepper:
    def __init__(self, network: Lstm) -> None:
        self.network, self.units = network, network.architecture.hidden
        self.embedding = network.token_embedding.T.contiguous()
        self.one_hot = self.embedding.shape[1] <= len(self.embedding)
        (incoming, recurrent, *biases), *upper = network.lstm.all_weights
        bias = biases[0] + biases[1]
        scale = torch.ones_like(bias)
        scale[2 * self.units : 3 * self.units] = 2
        layers = [(recurrent, incoming @ self.embedding if self.one_hot else incoming, bias)]
        layers += [(own, 2 * below, b1 + b2) for below, own, b1, b2 in upper]
        self.weights = [torch.cat([2 * a, b, c[:, None]], 1) * scale[:, None] for a, b, c in layers]
        self.gate_bias = (network.position_embedding @ incoming.T + bias) * scale
        self.first_bias, self.output = self.weights[0][:, -1], 2 * network.output.weight

    def start(self, n: int, context: Context | None = None) -> _State:
        layers = [_Layer(each, each.new_zeros(self.units, n)) for each in self.weights]
        for layer in layers:
            layer.hidden.zero_()
        return _State(layers)

    def step(self, state: _State, ids: Tensor) -> tuple[Tensor, Tensor]:
        first, *upper = state.layers
        self.first_bias.copy_(self.gate_bias[state.position])
        if self.one_hot:
            first.input.zero_().scatter_(0, ids[None], 1.0)
        else:
            torch.gather(self.embedding, 1, ids.expand_as(first.input), out=first.input)
        hidden = first.step()
        for layer in upper:
            layer.input.copy_(hidden)
            hidden = layer.step()
        state.position += 1
        return self.network.log_probs_at(state.position - 1, hidden, self.output), hidden

    def select(self, state: _State, rows: Tensor) -> _State:
        return _State([layer.select(rows) for layer in state.layers], state.position)
