"""What the networks that we train from scratch share: their shape, output layer and starts."""

import math
from abc import abstractmethod
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor, nn

from gamrl_ray.errors import require
from gamrl_ray.models.devices import Batching
from gamrl_ray.models.model import Model, Trace
from gamrl_ray.models.stepping import LstmWeights, Stepper
from gamrl_ray.seeding import global_stream
from gamrl_ray.sequences.batch import END, Batch, Context
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.user_code.fingerprints import is_plug_in

# A logit gap that float32 cannot tell from certainty, yet which keeps every sum finite.
CERTAIN = 30.0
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


class Network(Model):
    """A subclass gives a body, from ids to features. This adds the output layer."""

    position_bias: Tensor

    def __init_subclass__(cls) -> None:
        """An inherited stepper would sample from the parent's body, and not from this one."""
        if "features" in vars(cls) and "stepper" not in vars(cls):
            cls.stepper = Network.stepper  # type: ignore[method-assign]
        if "features" in vars(cls) and "walker" not in vars(cls):
            cls.walker = Network.walker  # type: ignore[method-assign]
            cls.kernel_weights = Network.kernel_weights  # type: ignore[method-assign]

    def __init__(
        self, symbols: int, max_length: int, architecture: Architecture, seed: int
    ) -> None:
        super().__init__()
        self.symbols, self.max_length, self.architecture = symbols, max_length, architecture
        self.floats_a_token = 3 * symbols + 12 * architecture.hidden * architecture.layers
        self.floats_a_state = 4 * architecture.hidden + symbols + max_length
        if type(self).stepper is Network.stepper:
            self.floats_a_state += 12 * architecture.hidden * max_length
        with global_stream(seed, "initialisation"):
            self.build()
            self.output = nn.Linear(architecture.hidden, symbols + 1)
        self.add_table("position_bias", torch.zeros(max_length + 1, symbols + 1))
        self.dropout = nn.Dropout(architecture.dropout)
        self.eval()

    @abstractmethod
    def build(self) -> None:
        """Make the body's layers, going by `symbols`, `max_length` and `architecture`."""

    @abstractmethod
    def features(self, inputs: Tensor) -> Tensor:
        """From ids `[step, sequence]` to `[step, sequence, hidden]`, never looking ahead."""

    def stepper(self) -> Stepper:
        """Slow, but right for any body. A network can give a faster one."""
        return _Recomputing(self)

    def kernel_weights(self, batching: Batching) -> LstmWeights | None:
        """If the CPU kernel can run this network."""
        return None

    def add_table(self, name: str, values: Tensor) -> None:
        if self.architecture.positional:
            self.register_parameter(name, nn.Parameter(values))
        else:
            self.register_buffer(name, values)

    def description(self) -> Json:
        shape = {"symbols": self.symbols, "max_length": self.max_length}
        return shape | {"architecture": asdict(self.architecture)}

    @classmethod
    def from_description(cls, description: Json) -> Self:
        architecture = Architecture(**description["architecture"])
        return cls(description["symbols"], description["max_length"], architecture, seed=0)

    def store(self, bundle: Bundle, name: str) -> None:
        super().store(bundle, name)
        if is_plug_in(type(self)):
            bundle.info[name]["probe"] = self._probe()

    @classmethod
    def restore(cls, bundle: Bundle, name: str, device: torch.device) -> Self:
        """A user's class may have been edited since, and old weights must not get a new meaning."""
        changed = f"the network {cls.kind} has changed since this run was trained"
        try:
            network = super().restore(bundle, name, device)
        except RuntimeError as error:
            require("state_dict" not in str(error), changed)
            raise
        stored = bundle.info[name].get("probe")
        require(
            not stored or math.isclose(network._probe(), stored, rel_tol=1e-3, abs_tol=1e-4),
            changed,
        )
        return network

    @torch.no_grad()
    def _probe(self) -> float:
        """A number that depends on the body."""
        ids = torch.arange(min(self.max_length, 6), device=self.device) % (self.symbols + 1)
        features = self.features(ids[:, None]).flatten()
        return float(features.abs() @ torch.linspace(1, 2, len(features), device=self.device))

    @torch.no_grad()
    def start_from_lengths(self, lengths: Tensor) -> Self:
        """Start near white noise whose lengths are distributed like these."""
        if self.architecture.positional:
            stops = torch.bincount(lengths, minlength=self.max_length + 1)
            continues = len(lengths) - stops.cumsum(0)
            odds = (stops + 0.01) / (continues + 0.01)
            self.position_bias[:, END] = odds.log() + math.log(self.symbols)
        return self

    def start_with_long_memory(self) -> Self:
        """For a start from white noise, where distant dependencies are all there is to learn."""
        return self

    def start_without_positions(self) -> Self:
        """For little data, which random position embeddings would help it to memorise."""
        return self

    @torch.no_grad()
    def scale_output(self, factor: float) -> Self:
        self.output.weight.mul_(factor)
        self.output.bias.mul_(factor)
        return self

    @torch.no_grad()
    def make_white_noise(self, shortest: int, longest: int) -> Self:
        """Uniform symbols, and a length that is uniform from `shortest` to `longest`."""
        self.scale_output(0.0)
        later_lengths = (longest - torch.arange(self.max_length + 1)).clamp(min=0)
        log_odds = (math.log(self.symbols) - later_lengths.log()).clamp(max=CERTAIN)
        log_odds[:shortest] = -CERTAIN
        self.position_bias[:, END] = log_odds.to(self.device)
        return self

    def logits(self, inputs: Tensor) -> Tensor:
        """From input ids `[step, sequence]` to `[step, id, sequence]`."""
        return self._output(self.features(inputs))

    def _output(self, features: Tensor) -> Tensor:
        bias = (self.position_bias[: len(features)] + self.output.bias)[:, :, None]
        flat = self.output.weight @ self.dropout(features).flatten(0, 1).T
        return flat.unflatten(1, features.shape[:2]).transpose(0, 1) + bias

    def next_log_probs(self, inputs: Tensor) -> Tensor:
        return self.log_probs_from(self.features(inputs))

    @torch.no_grad()
    def trace(self, batch: Batch) -> Trace:
        features = self.features(batch.teacher_forcing()[0])
        return Trace(features, self.log_probs_from(features))

    def log_probs_from(self, features: Tensor) -> Tensor:
        logits = self._output(features)
        if len(features) > self.max_length:
            logits[self.max_length, END + 1 :] = NEVER
        return logits.log_softmax(1)

    def log_probs_at(self, position: int, features: Tensor, weight: Tensor) -> Tensor:
        """For steppers: from `[unit, sequence]` to `[id, sequence]`, by the output's `weight`."""
        bias = self.position_bias[position] + self.output.bias
        return torch.addmm(bias[:, None], weight, features).log_softmax(0)


@dataclass
class _Recomputing:
    """Its state is the ids so far, which it runs again at each step."""

    network: Network

    def start(self, n: int, context: Context | None = None) -> list[Tensor]:
        return []

    def step(self, state: list[Tensor], ids: Tensor) -> tuple[Tensor, Tensor]:
        state.append(ids)
        features = self.network.features(torch.stack(state))[-1].T
        weight = self.network.output.weight
        return self.network.log_probs_at(len(state) - 1, features, weight), features

    def select(self, state: list[Tensor], rows: Tensor) -> list[Tensor]:
        return [ids[rows] for ids in state]
