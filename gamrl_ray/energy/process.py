"""The motif study's true process, with exact samples, probabilities and entropy."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gamrl_ray.energy.target import Term
from gamrl_ray.features import patterns
from gamrl_ray.features.automata import Automaton
from gamrl_ray.features.feature import Feature
from gamrl_ray.sequences.batch import Batch


def automaton(motif: str) -> Tensor:
    """`[state, bit]` to the next state: how much of the motif is matched, or all of it for good."""

    def longest_match(text: str) -> int:
        return max(n for n in range(len(text) + 1) if text.endswith(motif[:n]))

    rows = [[longest_match(motif[:state] + bit) for bit in "01"] for state in range(len(motif))]
    return torch.tensor([*rows, [len(motif)] * 2])


@dataclass(frozen=True)
class MotifProcess:
    """Coin flips that contain the motif with probability `share`, and lack it otherwise.

    Tables are indexed by outcome first: 0 for strings without the motif, 1 for those with it.
    """

    motif: str
    length: int
    p_zero: float = 0.5
    share: float = 1.0

    @cached_property
    def _next_state(self) -> Tensor:
        return automaton(self.motif)

    @cached_property
    def _log_coin(self) -> Tensor:
        return torch.tensor([self.p_zero, 1 - self.p_zero], dtype=torch.float64).log()

    @cached_property
    def _shares(self) -> Tensor:
        return torch.tensor([1 - self.share, self.share], dtype=torch.float64)

    @cached_property
    def _log_ahead(self) -> Tensor:
        """The log-chance that the flips left give the outcome, `[position, outcome, state]`."""
        found = torch.arange(len(self.motif) + 1) == len(self.motif)
        tables = [torch.stack([~found, found]).double().log()]
        for _ in range(self.length):
            tables.append((tables[-1][:, self._next_state] + self._log_coin).logsumexp(-1))
        return torch.stack(tables[::-1])

    @cached_property
    def _next_bit(self) -> Tensor:
        """The distribution of the next bit, `[position, outcome, state, bit]`."""
        joint = self._log_ahead[1:, :, self._next_state] + self._log_coin
        return joint.softmax(-1).nan_to_num()

    @cached_property
    def _log_boost(self) -> Tensor:
        """By outcome, log p(x) less the log-probability of x as plain flips."""
        return self._shares.log() - self._log_ahead[0, :, 0]

    @property
    def _pattern(self) -> patterns.Pattern:
        return patterns.literal([int(bit) for bit in self.motif])

    def has_motif(self, batch: Batch) -> Tensor:
        return patterns.contains(batch, self._pattern)

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        device = generator.device
        next_bit, next_state = self._next_bit.to(device), self._next_state.to(device)
        outcome = (torch.rand(n, generator=generator, device=device) < self.share).long()
        state, bits = torch.zeros_like(outcome), []
        for position in range(self.length):
            uniform = torch.rand(n, generator=generator, device=device, dtype=torch.float64)
            bits.append((uniform < next_bit[position, outcome, state, 1]).long())
            state = next_state[state, bits[-1]]
        return Batch(torch.stack(bits).T).pack(2)

    def log_prob(self, batch: Batch) -> Tensor:
        boost = self._log_boost.to(batch.device)[self.has_motif(batch).long()]
        return self._log_flips(batch) + boost

    def tilt(self) -> tuple[Term]:
        """Against white noise of this length, up to a constant."""
        moves, found = self._next_state.numpy(), np.arange(len(self.motif) + 1) == len(self.motif)
        whole = Automaton(
            np.arange(2),
            moves,
            self._log_coin.numpy() + 0.0 * moves,
            self._log_boost.numpy()[found.astype(int)],
            lambda lengths: np.where(lengths == self.length, 0.0, -np.inf),
        )
        return (Term("the motif", Feature(self.log_prob, None, lambda: whole), 1.0),)

    def softened(self, batch: Batch, beta: float) -> Tensor:
        """An easier log-energy, which charges β for each wrong bit of the closest match."""
        return self._log_flips(batch) - beta * patterns.distance(batch, self._pattern).double()

    def _log_flips(self, batch: Batch) -> Tensor:
        log_zero, log_one = self._log_coin.tolist()
        ones = (batch.packed == 1).sum(1, dtype=torch.int16).double()
        flips = ones * log_one + (self.length - ones) * log_zero
        return flips.masked_fill(batch.lengths != self.length, -math.inf)

    def log_prob_bound(self) -> float:
        return float(self.length * self._log_coin.max() + self._log_boost.max())

    def entropy(self) -> float:
        """Nats a string, by the chain rule over the automaton's states."""
        occupancy = torch.zeros(2, len(self.motif) + 1, dtype=torch.float64)
        occupancy[:, 0] = self._shares
        total = torch.special.entr(self._shares).sum()
        for next_bit in self._next_bit:
            total += (occupancy[..., None] * torch.special.entr(next_bit)).sum()
            flow = (occupancy[..., None] * next_bit).flatten(1)
            occupancy = torch.zeros_like(occupancy).index_add(1, self._next_state.flatten(), flow)
        return float(total)
