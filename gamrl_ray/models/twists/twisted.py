"""A policy that keeps its prior frozen, and learns only a twist: π(a|s) ∝ r(a|s) · ψ(s·a).

log ψ is the sum of two look-aheads: an automaton's fixed table, and a learned head.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.models.devices import FEWEST_KERNEL_SEQUENCES, Batching, batching_for
from gamrl_ray.models.model import Model, Scores, Trace, pick
from gamrl_ray.models.network import NEVER, Network
from gamrl_ray.models.stepping import Walker
from gamrl_ray.models.twists.heads import DenseHead, Head
from gamrl_ray.models.twists.table import TwistTable
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.storage import Json

if TYPE_CHECKING:
    from gamrl_ray.models.kernel.walk import KernelWalker


class Twisted(Model):
    kind = "twisted"
    # Whether ψ is right across prefixes, and not only across one prefix's next tokens.
    is_calibrated = False

    def __init__(self, prior: Model, table: TwistTable, head: Head) -> None:
        super().__init__()
        self.prior, self.table, self.head = prior.copy().requires_grad_(False), table, head
        self.symbols, self.max_length = prior.symbols, prior.max_length
        self.contexts, self.has_cheap_steps = prior.contexts, prior.has_cheap_steps
        # Scoring runs a cheap prior again, and reads a costly one's remembered trace.
        self.floats_a_token = head.floats_a_token + prior.floats_a_token * prior.has_cheap_steps
        self.floats_a_state = head.floats_a_state + prior.floats_a_state
        self.to(prior.device).eval()

    def score(self, batch: Batch) -> "TwistScores":
        return TwistScores(self, self.in_context(batch))

    def next_log_probs(self, inputs: Tensor) -> Tensor:
        return self.score(Batch.from_ids(inputs[1:])).next_tokens

    def log_prob(self, batch: Batch, batching: Batching | None = None) -> Tensor:
        scores = super().log_prob(batch, batching)
        return scores.masked_fill(scores < NEVER / 2, -math.inf)

    def stepper(self) -> "TwistStepper":
        return TwistStepper(self)

    def walker(self, batching: Batching) -> Walker:
        return self.kernel_walker(batching) or super().walker(batching)

    def kernel_walker(self, batching: Batching) -> "KernelWalker | None":
        with torch.no_grad():
            weights = isinstance(self.prior, Network) and self.prior.kernel_weights(batching)
        if not (weights and isinstance(self.head, DenseHead)):
            return None
        from gamrl_ray.models.kernel.twist import twist_of
        from gamrl_ray.models.kernel.walk import KernelWalker

        return KernelWalker(weights, twist_of(self.table, self.head))

    def class_of(self, ids: Tensor) -> Tensor:
        return self.prior.class_of(ids)

    def sequences_at_once(self, batching: Batching) -> int:
        if self.has_cheap_steps:
            return super().sequences_at_once(batching)
        return self.prior.sequences_at_once(batching)

    def draw_start(self, state: "TwistState", generator: torch.Generator | None) -> Tensor | float:
        return self.prior.draw_start(state.prior, generator)

    def draw_within(
        self, state: "TwistState", classes: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | float]:
        return self.prior.draw_within(state.prior, classes, generator)

    def remember(self, state: "TwistState", batch: Batch) -> Tensor | float:
        return self.prior.remember(state.prior, batch)

    def description(self) -> Json:
        return {"is_calibrated": self.is_calibrated, "prior": self.prior.kind}

    def stored_tensors(self) -> dict[str, Tensor]:
        """Without the prior, which a run stores by itself."""
        return {k: v for k, v in self.state_dict().items() if not k.startswith("prior.")}


class TwistScores(Scores):
    policy: Twisted

    def __init__(self, policy: Twisted, batch: Batch) -> None:
        super().__init__(policy, batch)
        self._before, self._chosen, counted = policy.prior.class_ids(batch)
        if policy.has_cheap_steps:  # its classes are its ids
            self._ids = self._before, self._chosen, counted
        else:
            self._ids = self.inputs[: len(counted)], self.targets[: len(counted)], counted

    @cached_property
    def _parts(self) -> tuple[Trace, Tensor, Tensor]:
        """The prior's trace, and then the table's and the head's `[step, class, sequence]`."""
        trace, table = self.policy.prior.trace(self.batch), self.policy.table
        states = table.states(self._before)
        increments = trace.log_masses.new_zeros(()).expand_as(trace.log_masses)
        if table.increments.shape[1:] != (1, 1):
            increments = table.at(torch.arange(len(states), device=states.device)[:, None], states)
        return trace, increments, self.policy.head(self._before, states, trace.features)

    @cached_property
    def _next_classes(self) -> Tensor:
        trace, increments, learned = self._parts
        if not self.policy.has_cheap_steps:
            # With thousands of classes, which lie side by side, softmax is quicker along them.
            logits = (learned + trace.log_masses + increments).transpose(1, 2)
            return logits.log_softmax(2).transpose(1, 2)
        return (trace.log_masses + increments + learned).log_softmax(1)

    @cached_property
    def next_tokens(self) -> Tensor:
        require(
            not isinstance(self._parts[0].log_within, Tensor),
            "a language model's twist has no `next_tokens`: use --policy lora",
        )
        return self._next_classes

    @cached_property
    def tokens(self) -> Tensor:
        # A loss that has asked for the parts has already paid for PyTorch's pass.
        is_alone = "_parts" not in vars(self) and len(self.batch) >= FEWEST_KERNEL_SEQUENCES
        if is_alone and (walker := self.policy.kernel_walker(batching_for(self.batch.device))):
            from gamrl_ray.models.kernel.twist_gradient import twist_tokens

            return twist_tokens(walker, cast(DenseHead, self.policy.head), self.targets)
        return (pick(self._next_classes, self._chosen) + self._parts[0].log_within) * self.counted

    @cached_property
    def features(self) -> Tensor:
        return self._parts[0].features

    @cached_property
    def prior_prefixes(self) -> Tensor:
        """log r of each prefix, as `[step, sequence]`. An ended sequence keeps its last value."""
        trace = self._parts[0]
        return ((pick(trace.log_masses, self._chosen) + trace.log_within) * self.counted).cumsum(0)

    @cached_property
    def twists(self) -> Tensor:
        """log ψ of each prefix, in the same way."""
        increments, learned = (pick(each, self._chosen) for each in self._parts[1:])
        return (increments * self.counted).cumsum(0) + learned.gather(0, self.counted.cumsum(0) - 1)


@dataclass
class TwistState:
    prior: Any
    head: Any
    automaton: Tensor
    position: int = 0
    # Of the last step, as `[class, sequence]`: log r plus the table's increment, and the head's
    # log ψ. SMC weighs prefixes by them.
    fixed: Tensor = torch.empty(0)
    learned: Tensor = torch.empty(0)


class TwistStepper:
    def __init__(self, policy: Twisted) -> None:
        self.policy, self.prior = policy, policy.prior.given(policy.contexts).stepper()

    def start(self, n: int, context: Context | None = None) -> TwistState:
        states = torch.zeros(n, dtype=torch.long, device=self.policy.device)
        return TwistState(self.prior.start(n, context), self.policy.head.start(n), states)

    def step(self, state: TwistState, ids: Tensor) -> tuple[Tensor, Tensor]:
        table, head, classes = self.policy.table, self.policy.head, self.policy.class_of(ids)
        log_prior, features = self.prior.step(state.prior, ids)
        state.automaton = table.after(state.automaton, classes)
        state.fixed = log_prior + table.at(state.position, state.automaton)
        state.learned = head.step(state.head, state.position, classes, state.automaton, features)
        state.position += 1
        return (state.fixed + state.learned).log_softmax(0), features

    def select(self, state: TwistState, rows: Tensor) -> TwistState:
        prior, head = (
            self.prior.select(state.prior, rows),
            self.policy.head.select(state.head, rows),
        )
        return replace(state, prior=prior, head=head, automaton=state.automaton[rows])
