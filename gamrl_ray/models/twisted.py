"""A policy that keeps its prior frozen, and learns only a twist: π(a|s) ∝ r(a|s) · ψ(s·a).

log ψ has two parts. A table over an automaton's states is fixed, and a head is learned.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize

from gamrl_ray.checkpoints import tensors_in
from gamrl_ray.models.devices import Batching
from gamrl_ray.models.memory import UNITS as MEMORY_UNITS
from gamrl_ray.models.memory import Memory
from gamrl_ray.models.network import NEVER, Network
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.policy import Policy, Scores, pick
from gamrl_ray.seeding import global_stream
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.storage import Bundle, Json

HEAD_UNITS = 64


class TwistTable(nn.Module):
    """What each next id adds to log ψ, by the position and by an automaton's state."""

    def __init__(self, classes: Tensor, moves: Tensor, rises: Tensor) -> None:
        super().__init__()
        # Frozen parameters, so that snapshots share them. END has class 0, which moves nothing.
        self.classes = nn.Parameter(classes, requires_grad=False)
        self.moves = nn.Parameter(moves, requires_grad=False)
        # `[position, state, class]`, with NEVER for what a requirement rules out.
        self.rises = nn.Parameter(rises, requires_grad=False)

    @classmethod
    def blank(cls, symbols: int, max_length: int, states: int = 1, classes: int = 1) -> Self:
        moves = torch.zeros(states, classes).long()
        rises = torch.zeros(max_length + 1, states, classes)
        return cls(torch.zeros(symbols + 1).long(), moves, rises)

    def after(self, states: Tensor, ids: Tensor) -> Tensor:
        return self.moves.take(states * self.moves.shape[1] + self.classes.take(ids))

    def states(self, inputs: Tensor) -> Tensor:
        """After each of the ids `[step, sequence]`."""
        if len(self.moves) == 1:
            return torch.zeros_like(inputs)
        moves, offsets = self.moves.data, self.classes.take(inputs[1:])
        states = [torch.zeros_like(inputs[0])]
        for offset in offsets:
            states.append(moves.take(offset.add_(states[-1], alpha=moves.shape[1])))
        return torch.stack(states)

    def at(self, positions: Tensor | int, states: Tensor) -> Tensor:
        """As `[..., id, sequence]`."""
        by_class = embedding(states + positions * len(self.moves), self.rises.flatten(0, 1))
        return by_class.transpose(-1, -2).index_select(-2, self.classes)


class TwistScores(Scores):
    policy: "Twisted"

    @cached_property
    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.policy.parts(self.inputs)

    @cached_property
    def next_tokens(self) -> Tensor:
        log_prior, rises, learned = self._parts
        return (log_prior + rises + learned).log_softmax(1)

    @cached_property
    def prior_prefixes(self) -> Tensor:
        """log r of each prefix, as `[step, sequence]`. An ended sequence keeps its last value."""
        return (pick(self._parts[0], self.targets) * self.counted).cumsum(0)

    @cached_property
    def twists(self) -> Tensor:
        """log ψ of each prefix, in the same way."""
        rises, learned = (pick(each, self.targets) for each in self._parts[1:])
        return (rises * self.counted).cumsum(0) + learned.gather(0, self.counted.cumsum(0) - 1)


class Twist(Policy):
    """Its scores have `prior_prefixes` and `twists`, and its steps `fixed` and `learned`."""

    # Whether ψ is right across prefixes, and not only across one prefix's next ids.
    is_calibrated = False


class Twisted(Twist):
    kind = "twisted"

    def __init__(self, prior: Network, table: TwistTable, has_memory: bool, seed: int) -> None:
        """A memory lets the head track what neither the prior nor the automaton does."""
        super().__init__()
        self.symbols, self.max_length = prior.symbols, prior.max_length
        self.prior, self.table = copy.deepcopy(prior).requires_grad_(False).eval(), table
        units = prior.architecture.hidden
        with global_stream(seed, "twist"):
            self.memory = Memory(self.symbols, self.max_length) if has_memory else None
            self.hidden = nn.Linear(units + has_memory * MEMORY_UNITS, HEAD_UNITS)
        self.by_position = nn.Parameter(torch.zeros(self.max_length + 1, HEAD_UNITS))
        self.by_state = nn.Parameter(torch.zeros(len(table.moves), HEAD_UNITS))
        self.output = nn.Parameter(torch.zeros(self.symbols + 1, HEAD_UNITS))
        bodies: list[Network | Memory] = [prior, *filter(None, [self.memory])]
        self.floats_a_token = (
            sum(x.floats_a_token for x in bodies) + 4 * HEAD_UNITS + 3 * self.symbols
        )
        self.floats_a_state = (
            sum(x.floats_a_state for x in bodies) + 2 * HEAD_UNITS + 2 * self.symbols
        )
        self.to(prior.device).eval()

    def parts(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """log r, the table's rise in log ψ, and the head's log ψ, each `[step, id, sequence]`."""
        with torch.no_grad():
            features = self.prior.features(inputs)
            log_prior, features = self.prior.log_probs_from(features), _standardised(features, 2)
            states = self.table.states(inputs)
            rises = self.table.at(torch.arange(len(inputs), device=inputs.device)[:, None], states)
        if self.memory:
            features = torch.cat([features, self.memory.features(inputs)], 2)
        hidden = self.hidden(features)
        hidden = hidden + self.by_position[: len(inputs), None] + embedding(states, self.by_state)
        learned = self.output @ hidden.relu().flatten(0, 1).T
        return log_prior, rises, learned.unflatten(1, inputs.shape).transpose(0, 1)

    def next_log_probs(self, inputs: Tensor) -> Tensor:
        log_prior, rises, learned = self.parts(inputs)
        return (log_prior + rises + learned).log_softmax(1)

    def score(self, batch: Batch) -> TwistScores:
        return TwistScores(self, batch)

    def stepper(self) -> "TwistStepper":
        return TwistStepper(self)

    def log_prob(self, batch: Batch, batching: Batching | None = None) -> Tensor:
        scores = super().log_prob(batch, batching)
        return scores.masked_fill(scores < NEVER / 2, -math.inf)

    def description(self) -> Json:
        shape = {"table": list(self.table.moves.shape), "has_memory": self.memory is not None}
        return shape | {"is_calibrated": self.is_calibrated}

    def store(self, bundle: Bundle, name: str) -> None:
        super().store(bundle, name)
        self.prior.store(bundle, f"{name}_prior")

    def stored_tensors(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.state_dict().items() if not k.startswith("prior.")}

    @classmethod
    def restore(cls, bundle: Bundle, name: str, device: torch.device) -> Self:
        prior, stored = restore_network(bundle, f"{name}_prior", device), bundle.info[name]
        table = TwistTable.blank(prior.symbols, prior.max_length, *stored["table"])
        policy = cls(prior, table, stored["has_memory"], seed=0)
        policy.is_calibrated = stored["is_calibrated"]
        policy.load_state_dict(prior.state_dict(prefix="prior.") | tensors_in(bundle, name))
        return policy


def restore_policy(bundle: Bundle, name: str, device: torch.device) -> Policy:
    is_twisted = bundle.info[name].get("kind") == Twisted.kind
    return (Twisted.restore if is_twisted else restore_network)(bundle, name, device)


def _standardised(features: Tensor, units: int) -> Tensor:
    """A stepper may give its features in any fixed scale."""
    return normalize(features, dim=units) * math.sqrt(features.shape[units])


@dataclass
class TwistState:
    prior: Any
    memory: Any
    automaton: Tensor
    position: int = 0
    # Of the last step, as `[id, sequence]`: log r with the table's rise, and the head's log ψ.
    fixed: Tensor = torch.empty(0)
    learned: Tensor = torch.empty(0)


class TwistStepper:
    def __init__(self, policy: Twisted) -> None:
        self.policy, self.prior, self.memory = policy, policy.prior.stepper(), policy.memory

    def start(self, n: int, context: Context | None = None) -> TwistState:
        states = torch.zeros(n, dtype=torch.long, device=self.policy.device)
        return TwistState(
            self.prior.start(n, context), self.memory and self.memory.start(n), states
        )

    def step(self, state: TwistState, ids: Tensor) -> tuple[Tensor, Tensor]:
        policy, table = self.policy, self.policy.table
        log_prior, features = self.prior.step(state.prior, ids)
        state.automaton = table.after(state.automaton, ids)
        state.fixed = log_prior + table.at(state.position, state.automaton)
        features = _standardised(features, 0)
        if self.memory:
            features = torch.cat([features, self.memory.step(state.memory, ids)])
        bias = policy.by_state + (policy.by_position[state.position] + policy.hidden.bias)
        hidden = (
            embedding(state.automaton, bias).addmm_(features.T, policy.hidden.weight.T).relu_().T
        )
        state.learned, state.position = policy.output @ hidden, state.position + 1
        return (state.fixed + state.learned).log_softmax(0), hidden

    def select(self, state: TwistState, rows: Tensor) -> TwistState:
        prior = self.prior.select(state.prior, rows)
        memory = self.memory and self.memory.select(state.memory, rows)
        return replace(state, prior=prior, memory=memory, automaton=state.automaton[rows])
