"""A twisted policy's start: ψ from the energy's automata, by dynamic programming.

The prior's next-token distributions, averaged by position and state, make a small Markov chain.
One backward pass over it gives each state's expected tilt.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gamrl_ray.energy.tilt import Term
from gamrl_ray.features.automata import Automaton, NoAutomaton
from gamrl_ray.models.devices import batching_for
from gamrl_ray.models.network import NEVER, Network
from gamrl_ray.models.twisted import Twisted, TwistTable
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch

# Later passes roll out from the twist so far, which visits the states that the prior seldom does.
PASSES, ROLLOUTS, ROLLOUT_TOKENS = 3, 1500, 500_000
# How many visits the marginals count for in each position and state.
SMOOTHING = 1.0
MAX_TABLE = 5_000_000


@dataclass(frozen=True)
class Start:
    policy: Twisted
    # 0 without an automaton.
    states: int
    warnings: list[str]


def twisted_start(prior: Network, terms: Sequence[Term], seed: int) -> Start:
    """With no terms, there is the head alone."""
    generator = stream(seed, "twist", prior.device)
    probe = prior.sample(ROLLOUTS // 8, generator)
    total, covered, warnings = summed(terms, probe, prior.symbols, prior.max_length)
    has_memory = not terms or len(covered) < len(terms)
    if not covered:
        blank = TwistTable.blank(prior.symbols, prior.max_length)
        return Start(Twisted(prior, blank, has_memory, seed), 0, warnings)
    chain = Chain(total, prior.max_length, prior.device)
    policy = Twisted(prior, chain.table, has_memory, seed)
    for _ in range(PASSES):
        batch = policy.sample(min(ROLLOUTS, ROLLOUT_TOKENS // prior.max_length), generator)
        floats = (batch.width + 1) * prior.floats_a_token
        for part in batch.chunks(max(1, batching_for(batch.device).floats_an_update // floats)):
            inputs, _, counted = part.teacher_forcing()
            with torch.no_grad():
                chain.observe(inputs, counted, prior.next_log_probs(inputs).exp().transpose(1, 2))
        chain.table.rises.data = chain.rises()
    return Start(policy, len(total.moves), warnings)


def summed(
    terms: Sequence[Term], probe: Batch, symbols: int, max_length: int
) -> tuple[Automaton, list[Term], list[str]]:
    """The automaton of those terms that can have one, those terms, and warnings of the others."""
    total, covered, warnings = Automaton.of_length(symbols, np.zeros_like), [], []
    for term in terms:
        try:
            if (automaton := term.automaton(probe)) is not None:
                total = _within_limit(total + automaton, max_length)
                covered.append(term)
        except NoAutomaton as reason:
            warnings.append(f"the twist has no automaton for {term.name}, and learns it: {reason}")
    return total, covered, warnings


def _within_limit(automaton: Automaton, max_length: int) -> Automaton:
    if automaton.moves.size * max_length > MAX_TABLE:
        raise NoAutomaton(f"its table would have over {MAX_TABLE:,} entries")
    return automaton


class Chain:
    """Class 0 is the end, and the automaton's classes follow."""

    def __init__(self, automaton: Automaton, max_length: int, device: torch.device) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(np.ascontiguousarray(array), device=device)

        states = np.arange(len(automaton.moves))
        by_length = automaton.by_length(np.arange(max_length + 1.0))
        self.gains, self.ending = (
            tensor(automaton.gains),
            tensor(by_length[:, None] + automaton.finals),
        )
        moves = tensor(np.column_stack([states, automaton.moves]))
        # The prior's probabilities, summed over visits, as `[position, state, class]`.
        self.sums = self.gains.new_zeros(max_length + 1, *moves.shape)
        self.table = TwistTable(
            pad(tensor(automaton.classes) + 1, (1, 0)), moves, self.sums.float()
        )

    def observe(self, inputs: Tensor, counted: Tensor, probs: Tensor) -> None:
        """`probs[step, sequence, id]` are the prior's, after each of the input ids."""
        (_, states, classes), by_id = self.sums.shape, probs[counted]
        by_class = by_id.new_zeros(len(by_id), classes).index_add_(1, self.table.classes, by_id)
        places = self.table.states(inputs) + states * (counted.cumsum(0) - 1)
        self.sums.view(-1, classes).index_add_(0, places[counted], by_class.double())

    def log_chances(self) -> Tensor:
        """Smoothed towards the position's mean, times how the state differs from such means."""
        overall = _normalised(self.sums.sum((0, 1)) + 1e-9)
        by_position = _normalised(self.sums.sum(1) + 1e-6 * overall)
        expected = self.sums.sum(2).T @ by_position
        by_state = (self.sums.sum(0) + SMOOTHING * overall) / (expected + SMOOTHING * overall)
        return _normalised(
            self.sums + SMOOTHING * _normalised(by_position[:, None] * by_state)
        ).log()

    def rises(self) -> Tensor:
        log_chances, onward = self.log_chances(), self.table.moves[:, 1:]
        rises, value = torch.full_like(log_chances, -math.inf), self.ending[-1]
        rises[-1, :, 0] = value - value
        for position in reversed(range(len(rises) - 1)):
            ahead = torch.cat([self.ending[position, :, None], self.gains + value[onward]], 1)
            value = (log_chances[position] + ahead).logsumexp(1)
            rises[position] = ahead - value[:, None]
        return rises.float().nan_to_num(NEVER, neginf=NEVER)


def _normalised(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True)
