"""What a twist remembers of a prefix, where no automaton does it: the n-grams that it has had.

Half of the units embed the n-grams that end at the last token. The other half keep the greatest
value so far, which can tell that a pattern has come. An LSTM takes far longer to find a rare one.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

UNITS, BUCKETS = 16, 16_381
# N-grams go up to the length at which there are 2¹⁶, since longer ones seldom come twice.
BITS, SHORTEST_WINDOW = 16, 2
# Each length costs a look-up, so a long window skips some.
MOST_ORDERS = 8


@dataclass
class _State:
    # `[sequence, distance]`, the latest id first.
    window: Tensor
    greatest: Tensor


class Memory(nn.Module):
    by_distance: Tensor
    by_order: Tensor

    def __init__(self, symbols: int, max_length: int) -> None:
        super().__init__()
        longest = max(SHORTEST_WINDOW, int(BITS / math.log2(max(symbols, 2))))
        self.width = min(longest, max_length)
        self.stride = math.ceil(self.width / MOST_ORDERS)
        self.orders = math.ceil(self.width / self.stride)
        # Of the window's distances, those at which an n-gram that is looked up begins.
        self.order_ends = slice((self.width - 1) % self.stride, None, self.stride)
        self.floats_a_token = self.floats_a_state = (self.orders + 4) * UNITS
        # A hash is a random linear function of the ids, and BUCKETS is prime.
        self.register_buffer("by_distance", torch.randint(1, BUCKETS, (self.width,)))
        self.register_buffer("by_order", torch.randint(1, BUCKETS, (self.orders,)))
        self.table = nn.Parameter(0.01 * torch.randn(BUCKETS, UNITS))

    def _embedded(self, window: Tensor) -> tuple[Tensor, ...]:
        hashes = (window * self.by_distance).cumsum(-1)
        rows = (hashes[..., self.order_ends] + self.by_order) % BUCKETS
        embedded = self.table.index_select(0, rows.movedim(-1, 0).flatten())
        return embedded.view(self.orders, *rows.shape[:-1], UNITS).sum(0).chunk(2, -1)

    def features(self, inputs: Tensor) -> Tensor:
        """From ids `[step, sequence]` to `[step, sequence, unit]`."""
        window = pad(inputs, (0, 0, self.width - 1, 0)).unfold(0, self.width, 1).flip(2)
        latest, kept = self._embedded(window)
        return torch.cat([latest, kept.cummax(0).values], 2)

    def start(self, n: int) -> _State:
        greatest = self.table.new_full((n, UNITS // 2), -math.inf)
        return _State(self.by_order.new_zeros(n, self.width), greatest)

    def step(self, state: _State, ids: Tensor) -> Tensor:
        """As `[unit, sequence]`."""
        state.window = torch.cat([ids[:, None], state.window[:, :-1]], 1)
        latest, kept = self._embedded(state.window)
        state.greatest = state.greatest.maximum(kept)
        return torch.cat([latest, state.greatest], 1).T

    def select(self, state: _State, rows: Tensor) -> _State:
        return _State(state.window[rows], state.greatest[rows])
