"""What the frozen model computed for recent sequences, so that no update has to run it again."""

from collections import OrderedDict

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gamrl_ray.models.model import Trace
from gamrl_ray.sequences.batch import Batch

KEPT_FLOATS, KEPT_SCORES = 200_000_000, 200_000
Key = tuple[int, ...]


def packed_trace(features: Tensor, log_masses: Tensor, log_within: Tensor) -> Tensor:
    """Side by side along the last axis, so that a sequence's trace is one tensor."""
    return torch.cat([features, log_masses, log_within[..., None]], -1)


def keys_of(batch: Batch) -> list[Key]:
    assert batch.context is not None
    context, (used, places) = batch.context, batch.context.index.unique(return_inverse=True)
    own = zip(context.inputs[used].rows(), used.tolist(), strict=True)
    prompts = [hash((*row, context.prompt(index).fields)) for row, index in own]
    pairs = zip(places.tolist(), batch.rows(), strict=True)
    return [(prompts[index], *row) for index, row in pairs]


class Traces:
    """The least recently used go first. A sequence's log r is small, so it stays for longer."""

    def __init__(self, units: int, classes: int, max_length: int) -> None:
        self.sizes = [units, classes, 1]
        self.capacity = max(64, KEPT_FLOATS // (sum(self.sizes) * max_length))
        self._packed: OrderedDict[Key, Tensor] = OrderedDict()
        self.log_probs: OrderedDict[Key, float] = OrderedDict()
        # Those that a preparation has stored, in float16. They are never dropped.
        self.banked: dict[Key, Tensor] = {}

    def __deepcopy__(self, memo: object) -> "Traces":
        return self

    def get(self, key: Key) -> Tensor | None:
        if key in self._packed:
            self._packed.move_to_end(key)
        return self._packed.get(key, self.banked.get(key))

    def put(self, key: Key, packed: Tensor, log_prob: float) -> Tensor:
        kept = self._packed[key] = packed.clone()
        self._packed.move_to_end(key)
        self.first_score(key, log_prob)
        if len(self._packed) > self.capacity:
            self._packed.popitem(last=False)
        return kept

    def first_score(self, key: Key, log_prob: float) -> float:
        """A sequence keeps the log-probability that it first had, whatever rounding gives later."""
        first = self.log_probs.setdefault(key, log_prob)
        self.log_probs.move_to_end(key)
        if len(self.log_probs) > KEPT_SCORES:
            self.log_probs.popitem(last=False)
        return first

    def stacked(self, packed: list[Tensor]) -> Trace:
        """With 0 after a sequence's end."""
        return self.unpacked(pad_sequence([each.float() for each in packed]))

    def unpacked(self, packed: Tensor) -> Trace:
        """From `[step, sequence, ...]`."""
        features, log_masses, log_within = packed.split(self.sizes, 2)
        return Trace(features, log_masses.transpose(1, 2), log_within[..., 0])
