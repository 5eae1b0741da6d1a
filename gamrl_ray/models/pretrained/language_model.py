"""A pretrained causal model, given prompts.

A token is drawn in two steps: its class, which a twist may favour, and then a token of that class.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from gamrl_ray.models.devices import Batching
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.causal import Causal, Cursor
from gamrl_ray.models.pretrained.classes import TokenClasses
from gamrl_ray.sequences.batch import END, Batch, Context
from gamrl_ray.storage import Json

if TYPE_CHECKING:
    from gamrl_ray.models.pretrained.guided import Steering

# Every class keeps some mass, so that its logarithm is finite.
LEAST_PROBABILITY = 1e-36


def probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(-1).clamp_(min=LEAST_PROBABILITY)


def entries(values: Tensor, places: Tensor) -> Tensor:
    """One entry of the last axis for each of the `places`."""
    return values.gather(-1, places[..., None])[..., 0]


@dataclass
class LmState:
    context: Context
    # Each sequence's place among those that the state started with.
    rows: Tensor
    # For each step so far: the `rows` that it had, and their packed trace. SMC keeps none.
    history: list[tuple[Tensor, Tensor]] | None
    cursor: Cursor | None = None
    # Of the last step: `[sequence, token]`, `[sequence, class]` and `[sequence, unit]`.
    probs: Tensor = torch.empty(0)
    log_masses: Tensor = torch.empty(0)
    features: Tensor = torch.empty(0)
    # A guided model's.
    steering: "Steering | None" = None


class LanguageModel(Model):
    has_cheap_steps = False
    contexts: Context

    def __init__(
        self, base: Causal, classes: TokenClasses, prompts: Context, max_length: int
    ) -> None:
        super().__init__()
        self.base, self.classes, self.contexts, self.max_length = base, classes, prompts, max_length
        self.symbols = self.floats_a_token = len(classes.of_token)
        cached = base.floats_a_cached_token() * (prompts.inputs.width + max_length)
        self.floats_a_state = cached + 2 * self.symbols

    @property
    def device(self) -> torch.device:
        return self.base.embeddings.device

    def description(self) -> Json:
        return {}

    def sequences_at_once(self, batching: Batching) -> int:
        if not batching.prefers_few_operations:
            return super().sequences_at_once(batching)
        cached = (self.floats_a_state - 2 * self.symbols) * self.base.model.dtype.itemsize
        # A step holds about four numbers for each token of the vocabulary, in float32.
        return max(1, self.base.working_bytes // (cached + 16 * self.symbols))

    def network(self) -> Causal:
        """With this model's own weights."""
        return self.base

    def stepper(self) -> "LmStepper":
        return LmStepper(self.network(), self.classes, self.contexts)

    def class_of(self, ids: Tensor) -> Tensor:
        return pad(self.classes.of_token, (1, 0), value=END)[ids]

    def class_ids(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Without the step at the length cap, since running the model there would tell nothing."""
        inputs, targets, counted = (x[: self.max_length] for x in batch.trimmed().teacher_forcing())
        return self.class_of(inputs), self.class_of(targets), counted

    def draw_within(
        self, state: LmState, classes: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        assert generator is not None, "the likeliest class need not hold the likeliest token"
        tokens, goes_on = (
            self.classes.sample_within(state.probs, classes, generator),
            classes != END,
        )
        log_within = entries(state.probs, tokens).log() - entries(state.log_masses, classes)
        return (tokens + 1) * goes_on, log_within * goes_on


@dataclass(frozen=True)
class LmStepper:
    network: Causal
    classes: TokenClasses
    prompts: Context

    def start(self, n: int, context: Context | None = None) -> LmState:
        """Without a context, all sequences follow the first prompt."""
        rows = torch.arange(n, device=self.prompts.index.device)
        if context is None:
            return LmState(replace(self.prompts, index=0 * rows), rows, None)
        return LmState(context, rows, [])

    def step(self, state: LmState, ids: Tensor) -> tuple[Tensor, Tensor]:
        if state.cursor is None:
            state.cursor, logits, state.features = self.network.begin(state.context)
        else:
            logits, state.features = self.network.advance(state.cursor, (ids - 1).clamp(min=0))
        if state.steering is None:
            state.probs = probabilities(logits)
        else:
            state.probs, state.features = state.steering.step(ids, logits, state.features)
        state.log_masses = self.classes.masses(state.probs).log()
        return state.log_masses.T, state.features.T

    def select(self, state: LmState, rows: Tensor) -> LmState:
        cursor = state.cursor and state.cursor.select(rows)
        own = LmState(state.context[rows], state.rows[rows], state.history, cursor)
        return replace(own, steering=state.steering and state.steering.select(rows))
