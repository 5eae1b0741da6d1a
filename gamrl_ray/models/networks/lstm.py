"""The LSTM. A small one runs on the CPU kernel, and the rest of this file is its PyTorch path.

The stepper's states are `[unit, sequence]`, so each gate is one contiguous block. A step is one
matrix product with `[hidden / 2, input, 1]`, then one sigmoid over all gates: since
tanh(x) = 2σ(2x) - 1, the factors of two can move into the weights. Buffers therefore hold half the
hidden state and twice the cell state.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from gamrl_ray.models.devices import FEWEST_KERNEL_SEQUENCES, Batching, batching_for
from gamrl_ray.models.model import Scores
from gamrl_ray.models.network import Network
from gamrl_ray.models.stepping import LstmWeights, StepWalker, Walker
from gamrl_ray.sequences.batch import END, Batch, Context

# Past these sizes PyTorch's own products are as quick, and can use several threads.
MOST_KERNEL_UNITS, MOST_KERNEL_SYMBOLS = 256, 1000
# The fused operation reads one-hot inputs, whose cost grows with the vocabulary.
MOST_FUSED_SYMBOLS = 48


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
        if inputs.shape[1] >= FEWEST_KERNEL_SEQUENCES and self._suits(batching_for(inputs.device)):
            return self._features_by_kernel(inputs)
        return self.lstm(self._embedded(inputs))[0]

    def score(self, batch: Batch) -> Scores:
        shape = self.architecture
        is_plain = shape.layers == 1 and not (self.training and shape.dropout)
        is_small = self.symbols <= MOST_FUSED_SYMBOLS and len(batch) >= FEWEST_KERNEL_SEQUENCES
        fuses = type(self).features is Lstm.features and self._suits(batching_for(batch.device))
        return (_FusedScores if is_plain and is_small and fuses else Scores)(self, batch)

    def _embedded(self, inputs: Tensor) -> Tensor:
        embedded = nn.functional.embedding(inputs, self.token_embedding)
        return self.dropout(embedded + self.position_embedding[: len(inputs), None])

    def _suits(self, batching: Batching) -> bool:
        is_small = self.architecture.hidden <= MOST_KERNEL_UNITS
        return batching.uses_kernel and is_small and self.output.weight.dtype == torch.float32

    def _features_by_kernel(self, inputs: Tensor) -> Tensor:
        from gamrl_ray.models.kernel.recurrence import lstm_layer

        drops = self.training and self.architecture.dropout > 0
        embedding, (first, *upper) = self._layers(len(inputs), folds=not drops)
        if drops:
            hidden = lstm_layer(*first, self._embedded(inputs).permute(2, 0, 1))
        else:
            rows = embedding.T.index_select(1, inputs.flatten())
            hidden = lstm_layer(*first, rows.unflatten(1, inputs.shape))
        for layer in upper:
            dropped = nn.functional.dropout(hidden, self.lstm.dropout, self.lstm.training)
            hidden = lstm_layer(*layer, dropped)
        return hidden.permute(1, 2, 0)

    def _layers(self, steps: int, folds: bool = True) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Folding moves positions into the bias, and a small vocabulary into the weights."""
        embedding, layers = self.token_embedding, list[tuple[Tensor, Tensor]]()
        for incoming, recurrent, *biases in self.lstm.all_weights:
            weights: Tensor = incoming
            bias = (biases[0] + biases[1]).expand(steps, -1)
            if folds and not layers:
                bias = torch.addmm(bias, self.position_embedding[:steps], incoming.T)
                if len(embedding) < embedding.shape[1]:
                    weights, embedding = incoming @ embedding.T, torch.eye(len(embedding))
            layers.append((torch.cat([recurrent, weights], 1), bias))
        return embedding, layers

    def kernel_weights(self, batching: Batching) -> LstmWeights | None:
        if not self._suits(batching) or self.symbols > MOST_KERNEL_SYMBOLS:
            return None
        bias = self.position_bias + self.output.bias
        return LstmWeights(*self._layers(len(bias)), self.output.weight, bias)

    def stepper(self) -> "_Stepper":
        return _Stepper(self)

    def walker(self, batching: Batching) -> Walker:
        if weights := self.kernel_weights(batching):
            from gamrl_ray.models.kernel.walk import KernelWalker

            return KernelWalker(weights)
        by_steps = StepWalker(self.stepper(), self.device, batching)
        # Its noise takes memory for every id at every step, and it never stops early.
        is_short = self.max_length * self.symbols <= 4 * self.floats_a_state
        return (
            _GumbelWalker(self, by_steps)
            if batching.prefers_few_operations and is_short
            else by_steps
        )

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


class _FusedScores(Scores):
    policy: Lstm

    @cached_property
    def tokens(self) -> Tensor:
        from gamrl_ray.models.kernel.tokens import TokenLogProbs

        own = self.policy
        body = own.token_embedding, own.position_embedding, *own.lstm.all_weights[0]
        output = own.output.weight, own.output.bias, own.position_bias
        return TokenLogProbs.apply(self.batch.packed, *body, *output)


@dataclass(frozen=True)
class _GumbelWalker:
    """Four operations a step: the likeliest id under Gumbel noise is a sample of the softmax."""

    network: Lstm
    by_steps: StepWalker

    def sample(self, n: int, steps: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        network, device = self.network, self.network.device
        if not n:
            return self.by_steps.sample(n, steps, generator)
        uniform = torch.rand(steps, n, network.symbols + 1, generator=generator, device=device)
        noise = uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()
        noisy = noise + (network.position_bias[:steps] + network.output.bias)[:, None]
        inputs = network.token_embedding + network.position_embedding[:steps, None]
        ids, state = torch.full((steps + 1, n), END, device=device), None
        lstm, weight = network.lstm, network.output.weight.T
        was_training, lstm.training = lstm.training, False
        for step in range(steps):
            hidden, state = lstm(inputs[step].index_select(0, ids[step])[None], state)
            torch.argmax(noisy[step].addmm_(hidden[0], weight), 1, out=ids[step + 1])
        lstm.training = was_training
        log_probs = (noisy - noise).log_softmax(2).gather(2, ids[1:, :, None])[..., 0]
        counted = (ids[:-1] != END).index_fill_(0, ids.new_zeros(1), True).cumprod(0)
        return ids[1:] * counted, (log_probs.double() * counted).sum(0)

    def score(self, ids: Tensor) -> Tensor:
        return self.by_steps.score(ids)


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
