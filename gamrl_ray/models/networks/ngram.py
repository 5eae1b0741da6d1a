"""One hidden layer over hashed embeddings of the last few tokens and of the whole prefix.

Short n-grams generalise, and the prefix's own entry can learn a table of rewards row by row.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from gamrl_ray.models.network import Network
from gamrl_ray.sequences.batch import Context

LONGEST, WIDTH = 6, 8
# Primes, for the hash's sake. The smaller is for spaces that have few prefixes.
FEW_BUCKETS, BUCKETS = 2039, 65_521


@dataclass
class _State:
    # `[sequence, LONGEST]`, the latest id first.
    window: Tensor
    prefix: Tensor
    position: int = 0


class Ngram(Network):
    kind = "ngram"
    by_distance: Tensor
    by_position: Tensor
    by_order: Tensor

    def build(self) -> None:
        steps, units = self.max_length + 1, self.architecture.hidden
        buckets = FEW_BUCKETS if (self.symbols + 1) ** min(steps, 12) < FEW_BUCKETS else BUCKETS
        # A hash is a random linear function of the ids.
        for name, size in {"distance": LONGEST, "position": steps, "order": LONGEST + 1}.items():
            self.register_buffer(f"by_{name}", torch.randint(1, buckets, (size,)))
        self.table = nn.Parameter(0.01 * torch.randn(buckets, WIDTH))
        self.hidden = nn.Linear((LONGEST + 1) * WIDTH, units)
        self.position_embedding = nn.Parameter(torch.zeros(steps, units))

    def _features(self, window: Tensor, prefix: Tensor, positions: Tensor) -> Tensor:
        hashes = torch.cat([(window * self.by_distance).cumsum(-1), prefix[..., None]], -1)
        embedded = embedding((hashes + self.by_order) % len(self.table), self.table)
        return (self.hidden(self.dropout(embedded.flatten(-2))) + positions).relu()

    def features(self, inputs: Tensor) -> Tensor:
        window = pad(inputs, (0, 0, LONGEST - 1, 0)).unfold(0, LONGEST, 1).flip(2)
        prefix = (inputs * self.by_position[: len(inputs), None]).cumsum(0)
        return self._features(window, prefix, self.position_embedding[: len(inputs), None])

    def stepper(self) -> "Ngram":
        return self

    def start(self, n: int, context: Context | None = None) -> _State:
        return _State(self.by_order.new_zeros(n, LONGEST), self.by_order.new_zeros(n))

    def step(self, state: _State, ids: Tensor) -> tuple[Tensor, Tensor]:
        position, state.position = state.position, state.position + 1
        state.window = torch.cat([ids[:, None], state.window[:, :-1]], 1)
        state.prefix = state.prefix + ids * self.by_position[position]
        features = self._features(state.window, state.prefix, self.position_embedding[position]).T
        return self.log_probs_at(position, features, self.output.weight), features

    def select(self, state: _State, rows: Tensor) -> _State:
        return _State(state.window[rows], state.prefix[rows], state.position)
