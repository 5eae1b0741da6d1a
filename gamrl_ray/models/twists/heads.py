"""The learned look-aheads. Each gives log ψ of every next class, and starts at 0."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize

from gamrl_ray.models.network import Network
from gamrl_ray.models.pretrained.guided import NEEDS
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.twists.memory import UNITS as MEMORY_UNITS
from gamrl_ray.models.twists.memory import Memory
from gamrl_ray.models.twists.table import TwistTable
from gamrl_ray.seeding import global_stream

HEAD_UNITS = 64


class Head(nn.Module, ABC):
    """It reads each prefix's last class, its automaton's state and the prior's features."""

    # What it adds to the prior's rough sizes, which bound memory.
    floats_a_token = floats_a_state = 0

    @abstractmethod
    def forward(self, inputs: Tensor, states: Tensor, features: Tensor) -> Tensor:
        """From `[step, sequence]` twice and `[step, sequence, unit]`, `[step, class, sequence]`."""

    @abstractmethod
    def step(
        self, own: Any, position: int, inputs: Tensor, states: Tensor, features: Tensor
    ) -> Tensor:
        """From `[sequence]` twice and `[unit, sequence]`, `[class, sequence]`."""

    def start(self, n: int) -> Any:
        """Its `own` state for stepping, if it keeps any."""

    def select(self, own: Any, rows: Tensor) -> Any:
        """That state for these sequences."""


class DenseHead(Head):
    """One hidden layer, with output weights for each id."""

    def __init__(self, prior: Network, table: TwistTable, has_memory: bool, seed: int) -> None:
        """A memory lets it track what neither the prior nor the automaton does."""
        super().__init__()
        with global_stream(seed, "twist"):
            self.memory = Memory(prior.symbols, prior.max_length) if has_memory else None
            units = prior.architecture.hidden + has_memory * MEMORY_UNITS
            self.hidden = nn.Linear(units, HEAD_UNITS)
        self.by_position = nn.Parameter(torch.zeros(prior.max_length + 1, HEAD_UNITS))
        self.by_state = nn.Parameter(torch.zeros(len(table.moves), HEAD_UNITS))
        self.output = nn.Parameter(torch.zeros(prior.symbols + 1, HEAD_UNITS))
        memory_floats = self.memory.floats_a_token if self.memory else 0
        self.floats_a_token = memory_floats + 4 * HEAD_UNITS + 3 * prior.symbols
        self.floats_a_state = memory_floats + 2 * HEAD_UNITS + 2 * prior.symbols

    def forward(self, inputs: Tensor, states: Tensor, features: Tensor) -> Tensor:
        features = _standardised(features, 2)
        if self.memory:
            features = torch.cat([features, self.memory.features(inputs)], 2)
        hidden = self.hidden(features)
        hidden = hidden + self.by_position[: len(inputs), None] + embedding(states, self.by_state)
        learned = self.output @ hidden.relu().flatten(0, 1).T
        return learned.unflatten(1, inputs.shape).transpose(0, 1)

    def step(
        self, own: Any, position: int, inputs: Tensor, states: Tensor, features: Tensor
    ) -> Tensor:
        features = _standardised(features, 0)
        if self.memory:
            features = torch.cat([features, self.memory.step(own, inputs)])
        bias = self.by_state + (self.by_position[position] + self.hidden.bias)
        hidden = embedding(states, bias).addmm_(features.T, self.hidden.weight.T).relu_()
        return self.output @ hidden.T

    def start(self, n: int) -> Any:
        return self.memory and self.memory.start(n)

    def select(self, own: Any, rows: Tensor) -> Any:
        return self.memory and self.memory.select(own, rows)


def _standardised(features: Tensor, unit_axis: int) -> Tensor:
    """A stepper may give its features in any fixed scale."""
    return normalize(features, dim=unit_axis) * math.sqrt(features.shape[unit_axis])


@dataclass(frozen=True, eq=False)
class HeadScales:
    """Fixed scalings for a language model, a few of whose units are far larger than the rest."""

    # `[unit]`
    mean: Tensor
    deviation: Tensor
    # `[class, unit]`
    embeddings: Tensor

    def __deepcopy__(self, memo: object) -> "HeadScales":
        return self

    @classmethod
    def of(cls, prior: LmPrior, mean: Tensor, deviation: Tensor) -> "HeadScales":
        means = prior.classes.means(prior.base.embeddings)
        return cls(mean, deviation, normalize((means - means.mean(0)) / (means.std(0) + 1e-6)))


class EmbeddingHead(Head):
    """A class's output weights follow from its embedding, so that similar tokens learn together."""

    automaton_classes: Tensor

    def __init__(self, scales: HeadScales, table: TwistTable, seed: int) -> None:
        """It takes its sizes from the table, and the classes that share weights of their own."""
        super().__init__()
        self.scales, (classes, units) = scales, scales.embeddings.shape
        self.register_buffer("automaton_classes", table.classes.data, persistent=False)
        with global_stream(seed, "twist"):
            self.hidden = nn.Parameter(0.3 * torch.randn(units, HEAD_UNITS))
            self.by_state = nn.Parameter(torch.randn(len(table.moves), HEAD_UNITS))
        self.by_position = nn.Parameter(torch.zeros(len(table.increments) - 1, HEAD_UNITS))
        self.output = nn.Parameter(torch.zeros(units, HEAD_UNITS))
        self.by_move = nn.Parameter(torch.zeros(table.moves.shape[1], HEAD_UNITS))
        self.floats_a_token = units + 6 * classes

    def _log_twists(self, by_position: Tensor, states: Tensor, features: Tensor) -> Tensor:
        """From features `[..., sequence, unit]` to `[..., class, sequence]`."""
        features = normalize((features - self.scales.mean) / self.scales.deviation, dim=-1)
        hidden = features @ self.hidden + embedding(states, self.by_state)
        hidden = (hidden + by_position).relu() / HEAD_UNITS**0.5
        weights = self.scales.embeddings @ self.output
        weights = weights + embedding(self.automaton_classes, self.by_move)
        return (hidden @ weights.T).transpose(-1, -2)

    def forward(self, inputs: Tensor, states: Tensor, features: Tensor) -> Tensor:
        return self._log_twists(self.by_position[: len(inputs), None], states, features)

    def step(
        self, own: Any, position: int, inputs: Tensor, states: Tensor, features: Tensor
    ) -> Tensor:
        return self._log_twists(self.by_position[position], states, features.T)


class GuidedHead(EmbeddingHead):
    """On a guided model, whose last feature tells how much of the target is still to be met."""

    def __init__(self, scales: HeadScales, labels: Tensor, max_length: int, seed: int) -> None:
        """Classes that have the same label move the requirements' automaton alike."""
        moves = labels.new_zeros(len(NEEDS) + 1, int(labels.max()) + 1)
        super().__init__(scales, TwistTable(labels, moves, torch.empty(max_length + 1)), seed)

    def _log_twists(self, by_position: Tensor, states: Tensor, features: Tensor) -> Tensor:
        own = features[..., : len(self.scales.mean)]
        return super()._log_twists(by_position, features[..., -1].long(), own)
