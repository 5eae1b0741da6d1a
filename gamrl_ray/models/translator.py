"""An attention encoder-decoder, with one embedding for source, target and output."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from gamrl_ray.models.model import Model, Scores
from gamrl_ray.seeding import global_stream
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.sequences.vocabulary import MAX_LENGTH
from gamrl_ray.storage import Json


@dataclass
class _State:
    """Encoded sources, and the decoder's memory. The first axis of each is the sequence."""

    states: Tensor
    padding: Tensor
    hidden: Tensor
    cell: Tensor


class TranslationScores(Scores):
    """A `sampled` output that reached its cap never chose to end. A reference has no cap."""

    def __init__(self, policy: "Translator", batch: Batch, sampled: bool) -> None:
        super().__init__(policy, batch)
        assert batch.context is not None
        encoded = policy.encode(batch.context.inputs)
        # `[source, unit]`, for a value function.
        self.summaries, state = encoded.cell, policy.select(encoded, batch.context.index)
        if sampled:
            steps = torch.arange(len(self.counted), device=policy.device)
            self._ids = (
                self.inputs,
                self.targets,
                self.counted & (steps[:, None] < policy.length_caps(batch.context)),
            )
        first = state.cell.tanh()[None], state.cell[None].contiguous()
        queries, _ = policy.decoder(policy.embed(self.inputs.T), first)
        # Steps that count, alone, since the output layer is most of the work.
        self._flat = policy.logits(policy.attend(state, queries)[self.counted.T]).log_softmax(1)

    def _by_step(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.counted.T.shape).masked_scatter(self.counted.T, values).T

    @cached_property
    def tokens(self) -> Tensor:
        return self._by_step(self._flat.gather(1, self.targets.T[self.counted.T][:, None]))

    @cached_property
    def sequences(self) -> Tensor:
        return self.tokens.T.sum(1)

    @cached_property
    def entropies(self) -> Tensor:
        """Of each step's next token, as `[step, sequence]`."""
        return self._by_step(-(self._flat.exp() * self._flat).sum(1))


class Translator(Model):
    """Its batches have a context, whose inputs are the sources. It is its own stepper."""

    kind = "translator"
    has_cheap_steps = False

    def __init__(self, symbols: int, hidden: int, seed: int, slack: int = 10) -> None:
        super().__init__()
        self.symbols, self.hidden, self.slack = symbols, hidden, slack
        self.max_length, self.floats_a_token = MAX_LENGTH, symbols
        with global_stream(seed, "initialisation"):
            self.embedding = nn.Parameter(torch.randn(symbols + 1, hidden) * hidden**-0.5)
            self.rightward, self.leftward, self.decoder = (
                nn.LSTM(hidden, hidden, batch_first=True) for _ in range(3)
            )
            self.merge, self.combine = nn.Linear(2 * hidden, hidden), nn.Linear(2 * hidden, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.output_bias = nn.Parameter(torch.zeros(symbols + 1))
        self.dropout = nn.Dropout(0.15)
        self.eval()

    def description(self) -> Json:
        return {"symbols": self.symbols, "hidden": self.hidden, "slack": self.slack}

    @classmethod
    def from_description(cls, description: Json) -> Self:
        return cls(description["symbols"], description["hidden"], 0, description["slack"])

    def embed(self, ids: Tensor) -> Tensor:
        return self.dropout(nn.functional.embedding(ids, self.embedding) * self.hidden**0.5)

    def encode(self, sources: Batch) -> _State:
        _, ids, real = (each.T for each in sources.teacher_forcing())
        embedded = self.embed(ids)
        # Reversing each source within its own length keeps padding out, and is faster than packing.
        positions = torch.arange(ids.shape[1], device=self.device)
        mirror = torch.where(real, sources.lengths[:, None] - positions, positions)
        mirror = mirror[:, :, None].expand_as(embedded)
        leftward = self.leftward(embedded.gather(1, mirror))[0].gather(1, mirror)
        states = self.merge(torch.cat([self.rightward(embedded)[0], leftward], 2)) + embedded / 4
        summary = (states * real[:, :, None]).sum(1) / real.sum(1, keepdim=True)
        return _State(states, ~real, summary, summary)

    def attend(self, state: _State, queries: Tensor) -> Tensor:
        scores = queries @ state.states.mT
        attention = scores.masked_fill(state.padding[:, None], -torch.inf).softmax(2)
        return torch.cat([queries, attention @ state.states], 2)

    def logits(self, attended: Tensor) -> Tensor:
        output = self.dropout(self.norm(self.combine(attended)))
        return nn.functional.linear(output, self.embedding, self.output_bias)

    def score(self, batch: Batch, sampled: bool = True) -> TranslationScores:
        return TranslationScores(self, batch, sampled)

    def length_caps(self, context: Context) -> Tensor:
        return 2 * context.inputs.lengths[context.index] + self.slack

    def stepper(self) -> Self:
        return self

    def start(self, n: int, context: Context | None = None) -> _State:
        assert context is not None
        state = self.select(self.encode(context.inputs), context.index)
        return replace(state, hidden=state.cell.tanh())

    def step(self, state: _State, ids: Tensor) -> tuple[Tensor, Tensor]:
        # nn.LSTM repacks its weights at every call, which costs more than one step does.
        memory, weights = (state.hidden, state.cell), self.decoder.all_weights[0]
        state.hidden, state.cell = torch.lstm_cell(self.embed(ids), memory, *weights)
        logits = self.logits(self.attend(state, state.hidden[:, None])[:, 0])
        return logits.log_softmax(1).T, state.hidden.T

    def select(self, state: _State, rows: Tensor) -> _State:
        return _State(*(getattr(state, each.name)[rows] for each in fields(state)))
