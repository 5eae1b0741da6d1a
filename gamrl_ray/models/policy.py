"""The policy seam: what training needs of a model."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gamrl_ray.checkpoints import add_tensors, tensors_in
from gamrl_ray.models.devices import Batching, batching_for
from gamrl_ray.models.stepping import Stepper, categorical, walk
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.storage import Bundle, Json


def pick(by_id: Tensor, ids: Tensor) -> Tensor:
    """The entries of `[step, id, sequence]` that `ids[step, sequence]` names."""
    return by_id.gather(1, ids[:, None])[:, 0]


class Scores:
    """A policy's log-probabilities of a batch, with gradients. Each is computed when first read."""

    def __init__(self, policy: "Policy", batch: Batch) -> None:
        self.policy, self.batch = policy, batch
        self.inputs, self.targets, self.counted = batch.teacher_forcing()

    @cached_property
    def next_tokens(self) -> Tensor:
        """log π(id | prefix) as `[step, id, sequence]`. Ids in the middle make softmax fast."""
        return self.policy.next_log_probs(self.inputs)

    @cached_property
    def tokens(self) -> Tensor:
        """log π of each token and of the end, as `[step, sequence]`, and 0 after the end."""
        return pick(self.next_tokens, self.targets) * self.counted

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


class Policy(nn.Module, ABC):
    """A distribution over sequences of up to `max_length` tokens, where the end is forced."""

    # The name under which it is stored.
    kind: ClassVar[str]
    symbols: int
    max_length: int
    # Rough sizes, which bound memory: of a token's activations, and of a sequence's state.
    floats_a_token: int
    floats_a_state: int

    @abstractmethod
    def stepper(self) -> Stepper:
        """For the present weights."""

    @abstractmethod
    def description(self) -> Json:
        """What `restore` needs to build it again, but for the weights."""

    def next_log_probs(self, inputs: Tensor) -> Tensor:
        """From input ids `[step, sequence]`. A policy has this, or a `score` of its own."""
        raise NotImplementedError

    def score(self, batch: Batch) -> Scores:
        return Scores(self, batch)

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
        frozen = {id(each): each for each in self.parameters() if not each.requires_grad}
        twin = copy.deepcopy(self, frozen)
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
        stepper, batching = self.stepper(), batching or batching_for(self.device)

        def of(chunk: Batch) -> Tensor:
            targets = chunk.trimmed().teacher_forcing()[1][: self.max_length]
            shape = len(chunk), len(targets)
            return walk(stepper, *shape, lambda step, _: targets[step], self.device, batching)[1]

        capped = batch.padded_to(min(batch.width, self.max_length))
        scores = torch.cat([of(x) for x in capped.chunks(batching.sequences(self.floats_a_state))])
        if batch.width > self.max_length:
            scores[batch.lengths > self.max_length] = -math.inf
        return scores

    @torch.no_grad()
    def sample_scored(
        self, n: int, generator: torch.Generator, batching: Batching | None = None
    ) -> tuple[Batch, Tensor]:
        stepper, batching = self.stepper(), batching or batching_for(self.device)
        size, batches, scores = batching.sequences(self.floats_a_state), [], []

        def choose(step: int, log_probs: Tensor) -> Tensor:
            return categorical(log_probs, generator)

        for start in range(0, max(n, 1), size):
            shape = min(size, n - start), self.max_length
            ids, total = walk(stepper, *shape, choose, self.device, batching)
            batches.append(Batch.from_ids(ids).pack(self.symbols).trimmed())
            scores.append(total)
        return Batch.concat(batches), torch.cat(scores)

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        return self.sample_scored(n, generator)[0]

    def generate(self, context: Context, generator: torch.Generator | None) -> Batch:
        """For a conditional policy: one sequence for each of the context's rows."""
        raise NotImplementedError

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
