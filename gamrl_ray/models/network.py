"""The autoregressive LSTM that serves as prior, proposal and policy."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gamrl_ray.errors import require
from gamrl_ray.models.devices import Batching, batching_for
from gamrl_ray.models.stepping import Stepper
from gamrl_ray.models.weights import load_weights, weights_of
from gamrl_ray.seeding import global_stream
from gamrl_ray.sequences.batch import END, Batch
from gamrl_ray.storage import Bundle

# A logit gap that float32 cannot tell from certainty, yet which keeps every sum finite.
CERTAIN = 20.0
NEVER = -1e30
MAX_POSITION_BIASES, MAX_HIDDEN = 20_000_000, 8192


@dataclass(frozen=True)
class Architecture:
    """The defaults are the compact network."""

    hidden: int = 32
    layers: int = 1
    embedding: int = 16
    dropout: float = 0.0
    # False gives one-hot inputs, with neither position embeddings nor position biases.
    positional: bool = True


def check_dimensions(symbols: int, max_length: int) -> None:
    require(
        symbols * max_length <= MAX_POSITION_BIASES,
        f"{symbols:,} symbols at {max_length:,} positions is past the limit of "
        f"{MAX_POSITION_BIASES:,} for their product",
    )


def pick(by_id: Tensor, ids: Tensor) -> Tensor:
    """The entries of `[step, id, sequence]` that `ids[step, sequence]` names."""
    return by_id.gather(1, ids[:, None])[:, 0]


class Network(nn.Module):
    """A distribution over sequences of up to `max_length` tokens, where the end is forced."""

    token_embedding: Tensor
    position_embedding: Tensor
    position_bias: Tensor

    def __init__(
        self, symbols: int, max_length: int, architecture: Architecture, seed: int
    ) -> None:
        super().__init__()
        self.symbols, self.max_length, self.architecture = symbols, max_length, architecture
        ids, steps = symbols + 1, max_length + 1
        width = architecture.embedding if architecture.positional else ids
        with global_stream(seed, "initialisation"):
            if architecture.positional:
                self.token_embedding = nn.Parameter(torch.randn(ids, width))
                self.position_embedding = nn.Parameter(torch.randn(steps, width))
                self.position_bias = nn.Parameter(torch.zeros(steps, ids))
            else:
                self.register_buffer("token_embedding", torch.eye(ids))
                self.register_buffer("position_embedding", torch.zeros(steps, width))
                self.register_buffer("position_bias", torch.zeros(steps, ids))
            between_layers = architecture.dropout if architecture.layers > 1 else 0.0
            self.lstm = nn.LSTM(
                width, architecture.hidden, architecture.layers, dropout=between_layers
            )
            self.output = nn.Linear(architecture.hidden, ids)
        self.dropout = nn.Dropout(architecture.dropout)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.output.weight.device

    def copy(self) -> "Network":
        twin = copy.deepcopy(self)
        twin.lstm.flatten_parameters()
        return twin

    def make_trainable(self) -> "Network":
        """Keep dropout off, but let cuDNN run backward, which it does in training mode only."""
        self.eval()
        self.lstm.dropout = 0.0
        self.lstm.train()
        return self

    @torch.no_grad()
    def start_from_lengths(self, lengths: Tensor) -> "Network":
        """Start near white noise whose lengths are distributed like these."""
        if self.architecture.positional:
            stops = torch.bincount(lengths, minlength=self.max_length + 1)
            continues = len(lengths) - stops.cumsum(0)
            odds = (stops + 0.01) / (continues + 0.01)
            self.position_bias[:, END] = odds.log() + math.log(self.symbols)
        return self

    @torch.no_grad()
    def start_with_long_memory(self) -> "Network":
        """Spread the units' memory spans up to the length cap (Tallec and Ollivier 2018).

        PyTorch's own start halves each state at every step, which hides distant dependencies.
        """
        spans = torch.linspace(0, math.log(self.max_length), self.architecture.hidden)
        for _, _, bias, _ in self.lstm.all_weights:
            admit, keep, _, _ = bias.chunk(4)
            keep += spans.to(self.device)
            admit -= spans.to(self.device)
        return self

    @torch.no_grad()
    def scale_output(self, factor: float) -> "Network":
        self.output.weight.mul_(factor)
        self.output.bias.mul_(factor)
        return self

    @torch.no_grad()
    def make_white_noise(self, shortest: int, longest: int) -> "Network":
        """Uniform symbols, and a length that is uniform from `shortest` to `longest`."""
        self.scale_output(0.0)
        later_lengths = (longest - torch.arange(self.max_length + 1)).clamp(min=0)
        log_odds = (math.log(self.symbols) - later_lengths.log()).clamp(max=CERTAIN)
        log_odds[:shortest] = -CERTAIN
        self.position_bias[:, END] = log_odds.to(self.device)
        return self

    def logits(self, inputs: Tensor) -> Tensor:
        """From input ids `[step, sequence]` to `[step, id, sequence]`.

        Ids are not last because a softmax over a short last axis does not vectorise.
        """
        steps = len(inputs)
        embedded = nn.functional.embedding(inputs, self.token_embedding)
        hidden, _ = self.lstm(self.dropout(embedded + self.position_embedding[:steps, None]))
        bias = (self.position_bias[:steps] + self.output.bias)[:, :, None]
        flat = self.output.weight @ self.dropout(hidden).flatten(0, 1).T
        return flat.unflatten(1, inputs.shape).transpose(0, 1) + bias

    def next_log_probs(self, inputs: Tensor) -> Tensor:
        """log π(id | prefix) as `[step, id, sequence]`."""
        logits = self.logits(inputs)
        if len(inputs) > self.max_length:
            logits[self.max_length, END + 1 :] = NEVER
        return logits.log_softmax(1)

    def forward(self, batch: Batch) -> Tensor:
        """Differentiable log-probabilities of a batch that is no wider than the cap."""

        def scores(rows: slice) -> Tensor:
            inputs, targets, counted = batch[rows].teacher_forcing()
            return (pick(self.next_log_probs(inputs), targets) * counted).sum(0)

        return self.in_parts(scores, batch)

    def in_parts(self, work: Callable[[slice], Tensor], batch: Batch, networks: int = 1) -> Tensor:
        """`work` on all rows. Where activations would be large, only one part's exist at a time."""
        shape = self.architecture
        floats = (
            networks * (batch.width + 1) * (3 * self.symbols + 12 * shape.hidden * shape.layers)
        )
        size = max(1, batching_for(self.device).floats_an_update // floats)
        if size >= len(batch):
            return work(slice(None))
        parts = (slice(start, start + size) for start in range(0, len(batch), size))
        return torch.cat([checkpoint(work, rows, use_reentrant=False) for rows in parts])

    def _stepper(self, batching: Batching | None) -> tuple[Stepper, int]:
        """With the number of sequences that it should take at once."""
        batching = batching or batching_for(self.device)
        floats_each = 4 * self.architecture.hidden + self.symbols + self.max_length
        return Stepper(self, batching), batching.sequences(floats_each)

    @torch.no_grad()
    def log_prob(self, batch: Batch, batching: Batching | None = None) -> Tensor:
        """Log-probabilities in float64, in bounded chunks; -inf past the length cap."""
        stepper, size = self._stepper(batching)
        capped = batch.padded_to(min(batch.width, self.max_length))
        scores = torch.cat([stepper.score(chunk) for chunk in capped.chunks(size)])
        if batch.width > self.max_length:
            scores[batch.lengths > self.max_length] = -math.inf
        return scores

    @torch.no_grad()
    def sample_scored(
        self, n: int, generator: torch.Generator, batching: Batching | None = None
    ) -> tuple[Batch, Tensor]:
        stepper, size = self._stepper(batching)
        counts = [min(size, n - start) for start in range(0, max(n, 1), size)]
        batches, scores = zip(*(stepper.sample(count, generator) for count in counts), strict=True)
        return Batch.concat(batches), torch.cat(scores)

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        return self.sample_scored(n, generator)[0]

    def store(self, bundle: Bundle, name: str) -> None:
        shape = {"symbols": self.symbols, "max_length": self.max_length}
        bundle.info[name] = shape | {"architecture": asdict(self.architecture)}
        bundle.add(name, weights_of(self))

    @classmethod
    def restore(cls, bundle: Bundle, name: str, device: torch.device) -> "Network":
        info = bundle.info[name]
        network = cls(info["symbols"], info["max_length"], Architecture(**info["architecture"]), 0)
        load_weights(network, bundle.group(name))
        return network.to(device)
