"""An attention encoder-decoder, with one embedding for source, target and output."""

import copy
from dataclasses import dataclass, fields

import torch
from torch import Tensor, nn

from gamrl_ray.models.weights import load_weights, weights_of
from gamrl_ray.seeding import global_stream
from gamrl_ray.sequences.batch import END, Batch
from gamrl_ray.storage import Bundle


@dataclass(frozen=True)
class Context:
    """Encoded sources. The first axis of each tensor is the sequence."""

    states: Tensor
    padding: Tensor
    summary: Tensor
    # An output is cut off at this many tokens.
    cap: Tensor

    def __getitem__(self, rows: Tensor) -> "Context":
        return Context(*(getattr(self, each.name)[rows] for each in fields(self)))

    def repeated(self, times: int) -> "Context":
        return self[torch.arange(len(self.cap), device=self.cap.device).repeat_interleave(times)]


class Translator(nn.Module):
    def __init__(self, symbols: int, hidden: int, seed: int, slack: int = 10) -> None:
        super().__init__()
        self.symbols, self.hidden, self.slack = symbols, hidden, slack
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

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def copy(self) -> "Translator":
        twin = copy.deepcopy(self)
        for lstm in (twin.rightward, twin.leftward, twin.decoder):
            lstm.flatten_parameters()
        return twin

    def make_trainable(self) -> "Translator":
        """Keep dropout off, but let cuDNN run backward, which it does in training mode only."""
        self.train().dropout.eval()
        return self

    def _embed(self, ids: Tensor) -> Tensor:
        return self.dropout(nn.functional.embedding(ids, self.embedding) * self.hidden**0.5)

    def encode(self, sources: Batch) -> Context:
        _, ids, real = (each.T for each in sources.teacher_forcing())
        embedded = self._embed(ids)
        # Reversing each source within its own length keeps padding out, and is faster than packing.
        positions = torch.arange(ids.shape[1], device=self.device)
        mirror = torch.where(real, sources.lengths[:, None] - positions, positions)
        mirror = mirror[:, :, None].expand_as(embedded)
        leftward = self.leftward(embedded.gather(1, mirror))[0].gather(1, mirror)
        states = self.merge(torch.cat([self.rightward(embedded)[0], leftward], 2)) + embedded / 4
        summary = (states * real[:, :, None]).sum(1) / real.sum(1, keepdim=True)
        return Context(states, ~real, summary, 2 * sources.lengths + self.slack)

    def _attend(self, context: Context, queries: Tensor) -> Tensor:
        scores = queries @ context.states.mT
        attention = scores.masked_fill(context.padding[:, None], -torch.inf).softmax(2)
        return torch.cat([queries, attention @ context.states], 2)

    def _logits(self, attended: Tensor) -> Tensor:
        output = self.dropout(self.norm(self.combine(attended)))
        return nn.functional.linear(output, self.embedding, self.output_bias)

    @staticmethod
    def _first_state(context: Context) -> tuple[Tensor, Tensor]:
        return context.summary.tanh()[None], context.summary[None].contiguous()

    def steps(
        self, context: Context, outputs: Batch, sampled: bool = True, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Each step's log-probability and, on request, entropy, as `[sequence, step]`.

        A `sampled` output that reached its cap never chose to end. A reference has no cap.
        """
        inputs, targets, counted = (each.T for each in outputs.teacher_forcing())
        if sampled:
            counted = counted & (
                torch.arange(counted.shape[1], device=self.device) < context.cap[:, None]
            )
        queries, _ = self.decoder(self._embed(inputs), self._first_state(context))
        log_probs = self._logits(self._attend(context, queries)[counted]).log_softmax(1)
        zeros = log_probs.new_zeros(counted.shape)
        chosen = zeros.masked_scatter(counted, log_probs.gather(1, targets[counted][:, None]))
        if not with_entropy:
            return chosen, zeros
        return chosen, zeros.masked_scatter(counted, -(log_probs.exp() * log_probs).sum(1))

    def log_prob(self, context: Context, outputs: Batch, sampled: bool = True) -> Tensor:
        return self.steps(context, outputs, sampled)[0].sum(1)

    @torch.no_grad()
    def generate(self, context: Context, generator: torch.Generator | None) -> Batch:
        """One output a source: a sample, or without a generator the greedy one."""
        ids = context.cap.new_full((int(context.cap.max()), len(context.cap)), END)
        running = torch.arange(len(context.cap), device=self.device)
        previous, (hidden, cell) = ids[0].clone(), (each[0] for each in self._first_state(context))
        weights = self.decoder.all_weights[0]
        for step in range(len(ids)):
            # nn.LSTM repacks its weights at every call, which costs more than one step does.
            hidden, cell = torch.lstm_cell(self._embed(previous), (hidden, cell), *weights)
            logits = self._logits(self._attend(context, hidden[:, None])[:, 0])
            previous = logits.argmax(1) if generator is None else _sample(logits, generator)
            ids[step, running] = previous
            going_on = ((previous != END) & (step + 1 < context.cap)).nonzero()[:, 0]
            if not len(going_on):
                break
            if len(going_on) < len(running):
                running, previous = running[going_on], previous[going_on]
                context, hidden, cell = context[going_on], hidden[going_on], cell[going_on]
        return Batch.from_ids(ids).trimmed()

    def store(self, bundle: Bundle, name: str) -> None:
        bundle.info[name] = {"symbols": self.symbols, "hidden": self.hidden, "slack": self.slack}
        bundle.add(name, weights_of(self))

    @classmethod
    def restore(cls, bundle: Bundle, name: str, device: torch.device) -> "Translator":
        translator = cls(**bundle.info[name], seed=0)
        load_weights(translator, bundle.group(name))
        return translator.to(device)


def _sample(logits: Tensor, generator: torch.Generator) -> Tensor:
    cumulative = logits.softmax(1).cumsum(1)
    uniform = torch.rand(len(logits), 1, generator=generator, device=logits.device)
    chosen = torch.searchsorted(cumulative, (1 - uniform) * cumulative[:, -1:])
    return chosen[:, 0].clamp(max=logits.shape[1] - 1)
