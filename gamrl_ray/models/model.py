"""The one interface of priors and policies: networks, language models and translators."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gamrl_ray import progress
from gamrl_ray.checkpoints import add_tensors, tensors_in
from gamrl_ray.models.devices import Batching, batching_for
from gamrl_ray.models.stepping import Stepper, StepWalker, Walker, categorical
from gamrl_ray.sequences.batch import END, Batch, Context
from gamrl_ray.storage import Bundle, Json


def pick(by_id: Tensor, ids: Tensor) -> Tensor:
    """The entries of `[step, id, sequence]` that `ids[step, sequence]` names."""
    return by_id.gather(1, ids[:, None])[:, 0]


class Scores:
    """A policy's log-probabilities of a batch, with gradients. Each is computed when first read."""

    def __init__(self, policy: "Model", batch: Batch) -> None:
        self.policy, self.batch = policy, batch

    @cached_property
    def _ids(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.batch.teacher_forcing()

    @property
    def inputs(self) -> Tensor:
        """The id before each step, as `[step, sequence]`."""
        return self._ids[0]

    @property
    def targets(self) -> Tensor:
        return self._ids[1]

    @property
    def counted(self) -> Tensor:
        """True up to and at a sequence's end."""
        return self._ids[2]

    @cached_property
    def next_tokens(self) -> Tensor:
        """log π(id | prefix) as `[step, id, sequence]`. Ids in the middle make softmax fast."""
        return self.policy.next_log_probs(self.inputs)

    @cached_property
    def tokens(self) -> Tensor:
        """log π of each token and of the end, as `[step, sequence]`, and 0 after the end."""
        return pick(self.next_tokens, self.targets) * self.counted

    @cached_property
    def features(self) -> Tensor:
        """What the policy knows of each prefix, as `[step, sequence, unit]`, with no gradient."""
        return self.policy.trace(self.batch).features

    @cached_property
    def sequences(self) -> Tensor:
        """log π(x)."""
        return self.in_parts(lambda scores, _: scores.tokens.sum(0))

    def in_parts(self, work: Callable[["Scores", slice], Tensor], networks: int = 1) -> Tensor:
        """`work(scores, rows)` for all rows, with only one part's activations alive at a time."""
        policy, batch = self.policy, self.batch
        floats = networks * (batch.width + 1) * policy.floats_a_token
        size = max(1, batching_for(policy.device).floats_an_update // floats)
        if size >= len(batch):
            return work(self, slice(None))

        def part(rows: slice) -> Tensor:
            return work(policy.score(batch[rows]), rows)

        parts = (slice(start, start + size) for start in range(0, len(batch), size))
        return torch.cat([checkpoint(part, rows, use_reentrant=False) for rows in parts])


@dataclass(frozen=True)
class Trace:
    """What a frozen prior computed for a batch. A twist needs nothing else of it."""

    # `[step, sequence, unit]`
    features: Tensor
    # The prior's log-probability of each class of tokens, as `[step, class, sequence]`.
    log_masses: Tensor
    # log r(token | its class), as `[step, sequence]`.
    log_within: Tensor | float = 0.0


class Model(nn.Module, ABC):
    """A distribution over sequences of up to `max_length` tokens, where the end is forced.

    Its stepper predicts classes of tokens. Each id is a class of its own, unless the vocabulary
    is so large that the model groups it.
    """

    # The name under which it is stored.
    kind: ClassVar[str]
    symbols: int
    max_length: int
    # Rough sizes, which bound memory: of a token's activations, and of a sequence's state.
    floats_a_token: int
    floats_a_state: int
    # Samples take their contexts evenly from these. None is the single, empty context.
    contexts: Context | None = None
    # If so, sequences advance in lockstep and share prefixes, since bookkeeping would cost more
    # than it saves. Otherwise finished ones are dropped, and no sample is drawn that can be spared.
    has_cheap_steps = True

    @abstractmethod
    def stepper(self) -> Stepper:
        """For the present weights."""

    def walker(self, batching: Batching) -> Walker:
        """A model with cheap steps may have a quicker way than step by step."""
        return StepWalker(self.stepper(), self.device, batching)

    @abstractmethod
    def description(self) -> Json:
        """What `restore` needs to build it again, but for the weights."""

    def next_log_probs(self, inputs: Tensor) -> Tensor:
        """From input ids `[step, sequence]`. A policy has this, or a `score` of its own."""
        raise NotImplementedError

    def score(self, batch: Batch) -> Scores:
        return Scores(self, batch)

    def trace(self, batch: Batch) -> Trace:
        """Only the prior of a twist needs this."""
        raise NotImplementedError

    def given(self, contexts: Context | None) -> Self:
        """The same weights under other contexts."""
        view = copy.copy(self)
        view.contexts = contexts
        return view

    def in_context(self, batch: Batch) -> Batch:
        """A batch that has no context follows the model's first."""
        if batch.context or not self.contexts:
            return batch
        first = self.contexts.index.new_zeros(len(batch))
        return Batch(batch.packed, replace(self.contexts, index=first))

    def class_of(self, ids: Tensor) -> Tensor:
        return ids

    def class_ids(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """As `Batch.teacher_forcing`, but by class."""
        return batch.teacher_forcing()

    def draw_start(self, state: Any, generator: torch.Generator | None) -> Tensor | float:
        """A mixture chooses each sequence's component here, and gives its log-probability."""
        return 0.0

    def draw_within(
        self, state: Any, classes: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | float]:
        """For each sequence, an id of its chosen class and the id's log-probability within it."""
        return classes, 0.0

    def length_caps(self, context: Context) -> Tensor:
        """For each sequence of the context."""
        return torch.full_like(context.index, self.max_length)

    def remember(self, state: Any, batch: Batch) -> Tensor | float:
        """Called with each generated batch. Gives a correction to its log-probabilities."""
        return 0.0

    def forward(self, batch: Batch) -> Tensor:
        """Differentiable log-probabilities of a batch that is no wider than the cap."""
        return self.score(batch).sequences

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def trainable_parameters(self) -> list[nn.Parameter]:
        return [each for each in self.parameters() if each.requires_grad]

    def copy(self) -> Self:
        """A snapshot, which shares whatever is frozen."""
        frozen = [each for each in self.parameters() if not each.requires_grad]
        twin = copy.deepcopy(self, {id(each): each for each in (*frozen, self.contexts)})
        for lstm in twin._lstms():
            lstm.flatten_parameters()
        return twin

    def make_trainable(self) -> Self:
        """Keep dropout off, but let cuDNN run backward, which it does in training mode only."""
        for lstm in self.eval()._lstms():
            lstm.train().dropout = 0.0
        return self

    def _lstms(self) -> list[nn.LSTM]:
        return [each for each in self.modules() if isinstance(each, nn.LSTM)]

    @torch.no_grad()
    def log_prob(self, batch: Batch, batching: Batching | None = None) -> Tensor:
        """Log-probabilities in float64, in bounded chunks; -inf past the length cap."""
        batching = batching or batching_for(self.device)
        capped = self.in_context(batch).padded_to(min(batch.width, self.max_length))
        walks = self.has_cheap_steps and not batching.prefers_few_operations
        scores = (self._log_prob_by_steps if walks else self._log_prob_at_once)(capped, batching)
        if batch.width > self.max_length:
            scores[batch.lengths > self.max_length] = -math.inf
        return scores

    def _log_prob_by_steps(self, batch: Batch, batching: Batching) -> Tensor:
        walker, size = self.walker(batching), batching.sequences(self.floats_a_state)
        parts = (x.trimmed().teacher_forcing()[1][: self.max_length] for x in batch.chunks(size))
        return torch.cat([walker.score(ids) for ids in parts])

    def _log_prob_at_once(self, batch: Batch, batching: Batching) -> Tensor:
        floats = max(self.symbols, self.floats_a_token) * (batch.width + 1)
        size = max(1, batching.floats_an_update // floats)
        scores = [torch.empty(0, dtype=torch.float64, device=self.device)]
        for part in filter(len, batch.chunks(size)):
            scores.append(self.log_prob_of_chunk(part if self.has_cheap_steps else part.trimmed()))
            progress.note(f"scored {sum(map(len, scores)):,} of {len(batch):,} sequences")
        return torch.cat(scores)

    def log_prob_of_chunk(self, batch: Batch) -> Tensor:
        return self.score(batch).tokens.double().sum(0)

    @torch.no_grad()
    def sample_scored(
        self, n: int, generator: torch.Generator, batching: Batching | None = None
    ) -> tuple[Batch, Tensor]:
        """Samples, and their log-probabilities in float64."""
        batching = batching or batching_for(self.device)
        sample = self._sample_in_lockstep if self.has_cheap_steps else self._sample_by_context
        batches, scores = zip(*sample(n, generator, batching), strict=True)
        return Batch.concat(batches), torch.cat(scores)

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        return self.sample_scored(n, generator)[0]

    def _sample_in_lockstep(
        self, n: int, generator: torch.Generator, batching: Batching
    ) -> Iterator[tuple[Batch, Tensor]]:
        walker, size = self.walker(batching), batching.sequences(self.floats_a_state)
        for start in range(0, max(n, 1), size):
            ids, total = walker.sample(min(size, n - start), self.max_length, generator)
            batch = Batch.from_ids(ids).pack(self.symbols)
            # Finding the longest would make the host wait.
            yield batch if batching.prefers_few_operations else batch.trimmed(), total

    def _sample_by_context(
        self, n: int, generator: torch.Generator, batching: Batching
    ) -> Iterator[tuple[Batch, Tensor]]:
        assert self.contexts is not None
        count = len(self.contexts.inputs)
        offset = torch.randint(count, (1,), generator=generator, device=self.device)
        # In order, so that the sequences that are drawn together share their few contexts.
        index = ((torch.arange(n, device=self.device) + offset) % count).sort().values
        yield self.sample_given(replace(self.contexts, index=index), generator, batching)

    def sequences_at_once(self, batching: Batching) -> int:
        return batching.sequences(self.floats_a_state)

    def sample_given(
        self, context: Context, generator: torch.Generator, batching: Batching | None = None
    ) -> tuple[Batch, Tensor]:
        """As `generate`, in bounded chunks."""
        n, size = len(context.index), self.sequences_at_once(batching or batching_for(self.device))
        parts = [
            (Batch(context.index.new_empty(0, 0).int(), context[:0]), context.index[:0].double())
        ]
        for index in context.index.tensor_split(math.ceil(n / size)) if n else ():
            parts.append(self.generate(replace(context, index=index), generator))
            if (drawn := sum(len(scores) for _, scores in parts)) < n:
                progress.note(f"drew {drawn:,} of {n:,} samples")
        batches, scores = zip(*parts, strict=True)
        return Batch.concat(batches), torch.cat(scores)

    @torch.no_grad()
    def generate(self, context: Context, generator: torch.Generator | None) -> tuple[Batch, Tensor]:
        """A sample for each sequence of the context, or without a generator the greedy output."""
        stepper, caps = self.stepper(), self.length_caps(context)
        state, running = (
            stepper.start(len(caps), context),
            torch.arange(len(caps), device=self.device),
        )
        ids = running.new_full((int(caps.max()), len(caps)), END)
        total, previous = torch.zeros_like(caps, dtype=torch.float64), ids[0].clone()
        total += self.draw_start(state, generator)
        for step in range(len(ids)):
            log_probs, _ = stepper.step(state, previous)
            chosen = categorical(log_probs, generator) if generator else log_probs.T.argmax(1)
            previous, log_within = self.draw_within(state, chosen, generator)
            ids[step, running] = previous
            total[running] += log_probs.gather(0, chosen[None])[0] + log_within
            (going_on,) = ((previous != END) & (step + 1 < caps)).nonzero(as_tuple=True)
            if not len(going_on):
                break
            if len(going_on) < len(running):
                state = stepper.select(state, going_on)
                running, previous, caps = running[going_on], previous[going_on], caps[going_on]
        batch = Batch(Batch.from_ids(ids).packed.int(), context).trimmed()
        return batch, total + self.remember(state, batch)

    def store(self, bundle: Bundle, name: str) -> None:
        bundle.info[name] = self.description() | {"kind": self.kind}
        add_tensors(bundle, name, self.stored_tensors())

    def stored_tensors(self) -> dict[str, Tensor]:
        return self.state_dict()

    @classmethod
    def from_description(cls, description: Json) -> Self:
        """A policy has this, or a `restore` of its own."""
        raise NotImplementedError

    @classmethod
    def restore(cls, bundle: Bundle, name: str, device: torch.device) -> Self:
        policy = cls.from_description(bundle.info[name])
        policy.load_state_dict(tensors_in(bundle, name))
        return policy.to(device)
