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
        self.orders = min(longest, max_length)
        self.floats_a_token = self.floats_a_state = (self.orders + 4) * UNITS
        # A hash is a random linear function of the ids, and BUCKETS is prime.
        for name in ("by_distance", "by_order"):
            self.register_buffer(name, torch.randint(1, BUCKETS, (self.orders,)))
        self.table = nn.Parameter(0.01 * torch.randn(BUCKETS, UNITS))

    def _embedded(self, window: Tensor) -> tuple[Tensor, ...]:
        rows = ((window * self.by_distance).cumsum(-1) + self.by_order) % BUCKETS
        embedded = self.table.index_select(0, rows.movedim(-1, 0).flatten())
        return embedded.view(self.orders, *rows.shape[:-1], UNITS).sum(0).chunk(2, -1)

    def features(self, inputs: Tensor) -> Tensor:
        """From ids `[step, sequence]` to `[step, sequence, unit]`."""
        window = pad(inputs, (0, 0, self.orders - 1, 0)).unfold(0, self.orders, 1).flip(2)
        latest, kept = self._embedded(window)
        return torch.cat([latest, kept.cummax(0).values], 2)

    def start(self, n: int) -> _State:
        greatest = self.table.new_full((n, UNITS // 2), -math.inf)
        return _State(self.by_order.new_zeros(n, self.orders), greatest)

    def step(self, state: _State, ids: Tensor) -> Tensor:
        """As `[unit, sequence]`."""
        state.window = torch.cat([ids[:, None], state.window[:, :-1]], 1)
        latest, kept = self._embedded(state.window)
        state.greatest = state.greatest.maximum(kept)
        return torch.cat([latest, state.greatest], 1).T

    def select(self, state: _State, rows: Tensor) -> _State:
        return _State(state.window[rows], state.greatest[rows])
