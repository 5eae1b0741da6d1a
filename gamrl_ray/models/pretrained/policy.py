"""What the policies on a pretrained model share: prompts, sampling and stepping.

A token is drawn in two steps: its class, which a twist may favour, and then a token of that class.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from gamrl_ray import progress
from gamrl_ray.models.devices import Batching, batching_for
from gamrl_ray.models.network import NEVER
from gamrl_ray.models.policy import Policy
from gamrl_ray.models.pretrained.causal import Causal, Cursor
from gamrl_ray.models.pretrained.classes import TokenClasses
from gamrl_ray.models.pretrained.traces import Trace
from gamrl_ray.models.stepping import categorical
from gamrl_ray.sequences.batch import END, PAD, Batch, Context
from gamrl_ray.storage import Json

# Every class keeps some mass, so that its logarithm is finite.
LEAST_PROBABILITY = 1e-36


def probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(-1).clamp_(min=LEAST_PROBABILITY)


class LmPolicy(Policy):
    """Probabilities are given the prompt. Samples take their prompts evenly from `prompts`."""

    def __init__(
        self, base: Causal, classes: TokenClasses, prompts: Batch, max_length: int
    ) -> None:
        super().__init__()
        self.base, self.classes, self.prompts, self.max_length = base, classes, prompts, max_length
        self.symbols = self.floats_a_token = len(classes.of_token)
        cached = base.floats_a_cached_token() * (prompts.width + max_length)
        self.floats_a_state = cached + 2 * self.symbols

    @property
    def device(self) -> torch.device:
        return self.base.embeddings.device

    def description(self) -> Json:
        return {}

    def network(self) -> Causal:
        return self.base

    def given(self, prompts: Batch) -> Self:
        """The same weights under other prompts."""
        view = copy.copy(self)
        view.prompts = prompts.to(self.device)
        return view

    def in_context(self, batch: Batch) -> Batch:
        """A batch that has no context follows the first prompt."""
        return Batch(batch.packed, batch.context or Context.each(self.prompts[:1], len(batch)))

    def class_ids(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """As `Batch.teacher_forcing`, but by class, and without the step that the cap forces."""
        by_id = pad(self.classes.of_token, (1, 0), value=END)
        inputs, targets, counted = (x[: self.max_length] for x in batch.trimmed().teacher_forcing())
        return by_id[inputs], by_id[targets], counted

    def moved(self, states: Tensor, chosen: Tensor) -> Tensor:
        """A twist's automaton, after each row's chosen class."""
        return states

    def twists(
        self, positions: Tensor | int, states: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What the automaton and the head add to each class's log-mass, as `[..., class]`."""
        nothing = features.new_zeros(len(self.classes)).expand(*states.shape, -1)
        return nothing, nothing

    def remember(self, batch: Batch, packed: Tensor, log_probs: Tensor) -> Tensor:
        """Told of the network's trace `[sequence, step, ...]` and log-probability of each sample.

        Gives the log-probabilities that it will report of them from now on.
        """
        return log_probs

    def _log_prob(self, batch: Batch) -> Tensor:
        return self.score(batch).tokens.double().sum(0)

    @torch.no_grad()
    def log_prob(self, batch: Batch, batching: Batching | None = None) -> Tensor:
        capped = self.in_context(batch).padded_to(min(batch.width, self.max_length))
        floats = (batching or batching_for(self.device)).floats_an_update
        scores = [torch.empty(0, dtype=torch.float64, device=self.device)]
        for part in filter(len, capped.chunks(max(1, floats // self.symbols // self.max_length))):
            scores.append(self._log_prob(part.trimmed()).double())
            progress.note(f"scored {sum(map(len, scores)):,} of {len(batch):,} sequences")
        return torch.cat(scores).masked_fill(batch.lengths > self.max_length, -math.inf)

    @torch.no_grad()
    def sample_scored(
        self, n: int, generator: torch.Generator, batching: Batching | None = None
    ) -> tuple[Batch, Tensor]:
        offset = torch.randint(len(self.prompts), (1,), generator=generator, device=self.device)
        index = (torch.arange(n, device=self.device) + offset) % len(self.prompts)
        size = (batching or batching_for(self.device)).sequences(self.floats_a_state)
        batches = [Batch(index.new_empty(0, 0).int(), Context(self.prompts, index[:0]))]
        scores = [torch.empty(0, dtype=torch.float64, device=self.device)]
        for part in index.tensor_split(math.ceil(n / size)) if n else ():
            batch, own = self._sample(Context(self.prompts, part), generator)
            batches.append(batch)
            scores.append(own)
            if (drawn := sum(map(len, scores))) < n:
                progress.note(f"drew {drawn:,} of {n:,} samples")
        return Batch.concat(batches), torch.cat(scores)

    def _sample(self, context: Context, generator: torch.Generator) -> tuple[Batch, Tensor]:
        """Finished rows are dropped."""
        network, n = self.network(), len(context.index)
        cursor, logits, features = network.begin(context)
        running = torch.arange(n, device=self.device)
        tokens, states = running.new_full((n, self.max_length), PAD), torch.zeros_like(running)
        traces = features.new_zeros(n, self.max_length, features.shape[1] + len(self.classes) + 1)
        twisted, plain = torch.zeros(2, n, dtype=torch.float64, device=self.device)
        for step in range(self.max_length):
            probs = probabilities(logits)
            log_masses = self.classes.masses(probs).log()
            rises, learned = self.twists(step, states, features)
            by_class = (log_masses + rises + learned).log_softmax(1)
            chosen = categorical(by_class.T, generator)
            drawn = self.classes.sample_within(probs, chosen, generator)
            within = (entries(probs, drawn).log() - entries(log_masses, chosen)) * (chosen != END)
            twisted[running] += entries(by_class, chosen) + within
            plain[running] += entries(log_masses, chosen) + within
            traces[running, step] = Trace(features, log_masses, within).packed()
            (going_on,) = chosen.nonzero(as_tuple=True)
            if len(going_on) < len(running):
                cursor, running = cursor.select(going_on), running[going_on]
            drawn, states = drawn[going_on], self.moved(states, chosen)[going_on]
            tokens[running, step] = drawn
            if not len(running) or step + 1 == self.max_length:
                break
            logits, features = network.advance(cursor, drawn)
        batch = Batch(tokens.int(), context)
        return batch.trimmed(), twisted - plain + self.remember(batch, traces, plain)

    def stepper(self) -> "LmStepper":
        return LmStepper(self)


def entries(values: Tensor, places: Tensor) -> Tensor:
    """Along the last axis."""
    return values.gather(-1, places[..., None])[..., 0]


def by_id(by_token: Tensor, ends: Tensor) -> Tensor:
    """Log-probabilities with the end first, and with every end token merged into it."""
    end = by_token[..., ends].logsumexp(-1, keepdim=True)
    return torch.cat([end, by_token.index_fill(-1, ends, NEVER)], -1)


@dataclass
class LmState:
    context: Context
    automaton: Tensor
    cursor: Cursor | None = None
    position: int = 0
    # Of the last step, as `[id, sequence]`: log r with the table's rise, and the head's log ψ.
    fixed: Tensor = torch.empty(0)
    learned: Tensor = torch.empty(0)


class LmStepper:
    """Over all ids, for SMC."""

    def __init__(self, policy: LmPolicy) -> None:
        self.policy, self.network = policy, policy.network()
        self.class_of = pad(policy.classes.of_token, (1, 0), value=END)
        (self.ends,) = (policy.classes.of_token == END).nonzero(as_tuple=True)

    def start(self, n: int, context: Context | None = None) -> LmState:
        context = context or Context.each(self.policy.prompts[:1], n)
        return LmState(context, torch.zeros_like(context.index))

    def step(self, state: LmState, ids: Tensor) -> tuple[Tensor, Tensor]:
        if state.cursor is None:
            state.cursor, logits, features = self.network.begin(state.context)
        else:
            logits, features = self.network.advance(state.cursor, (ids - 1).clamp(min=0))
        state.automaton = self.policy.moved(state.automaton, self.class_of[ids])
        rises, learned = self.policy.twists(state.position, state.automaton, features)
        fixed = by_id(logits.log_softmax(1), self.ends) + rises[:, self.class_of]
        learned = learned[:, self.class_of]
        state.fixed, state.learned, state.position = fixed.T, learned.T, state.position + 1
        return (fixed + learned).log_softmax(1).T, features.T

    def select(self, state: LmState, rows: Tensor) -> LmState:
        cursor = state.cursor and state.cursor.select(rows)
        context = replace(state.context, index=state.context.index[rows])
        return replace(state, context=context, cursor=cursor, automaton=state.automaton[rows])
