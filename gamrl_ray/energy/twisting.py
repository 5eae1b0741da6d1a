"""A twisted policy's start: ψ from the target's automata, by dynamic programming.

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

from gamrl_ray.energy.target import Term
from gamrl_ray.features.automata import Automaton, NoAutomaton
from gamrl_ray.models.devices import batching_for
from gamrl_ray.models.model import Model
from gamrl_ray.models.network import NEVER, Network
from gamrl_ray.models.twists.heads import DenseHead
from gamrl_ray.models.twists.table import TwistTable
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch

# Later passes roll out from the twist so far, which visits the states that the prior seldom does.
PASSES, ROLLOUTS, ROLLOUT_TOKENS = 3, 1500, 500_000
# How many visits the marginals count for in each position and state.
SMOOTHING = 1.0
MAX_TABLE = 5_000_000


def twisted_start(prior: Network, terms: Sequence[Term], seed: int) -> tuple[Twisted, list[str]]:
    """The policy, and warnings of terms that it has no automaton for."""
    generator = stream(seed, "twist", prior.device)
    found = CombinedAutomaton.of(
        terms, prior.sample(ROLLOUTS // 8, generator), prior.symbols, prior.max_length
    )
    chain = MarkovChain(prior, found.automaton) if found.covered else None
    table = chain.table if chain else TwistTable.blank(prior.symbols + 1, prior.max_length)
    has_memory = not terms or len(found.covered) < len(terms)
    policy = Twisted(prior, table, DenseHead(prior, table, has_memory, seed))
    if chain:
        for _ in range(PASSES):
            rollouts = min(ROLLOUTS, ROLLOUT_TOKENS // prior.max_length)
            chain.observe(policy.sample(rollouts, generator))
            chain.update_table()
    return policy, found.warnings


@dataclass(frozen=True)
class CombinedAutomaton:
    """The sum of those terms that have an automaton, as far as the limits allow."""

    automaton: Automaton
    covered: list[Term]
    warnings: list[str]

    @classmethod
    def of(
        cls, terms: Sequence[Term], probe: Batch, symbols: int, length: int, bounded: bool = True
    ) -> "CombinedAutomaton":
        """Requirements go first, since they gain most from one. `probe` has samples to check on.

        It is `bounded` where it has to fit a table by position, state and class.
        """
        total, warnings = Automaton.of_length(symbols, np.zeros_like), []
        covered: list[Term] = []
        for term in sorted(terms, key=lambda term: term.weight is not None):
            try:
                if (automaton := term.automaton(probe)) is not None:
                    larger = total + automaton
                    if bounded and larger.moves.size * length > MAX_TABLE:
                        raise NoAutomaton(f"its table would have over {MAX_TABLE:,} entries")
                    total, covered = larger, [*covered, term]
            except NoAutomaton as reason:
                warnings.append(
                    f"the twist has no automaton for {term.name}, and learns it: {reason}"
                )
        return cls(total, covered, warnings)


class MarkovChain:
    """Over positions and an automaton's states. Class 0 is the end, and the automaton's follow."""

    def __init__(self, prior: Model, automaton: Automaton) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(np.ascontiguousarray(array), device=prior.device)

        self.prior = prior
        by_length = automaton.by_length(np.arange(prior.max_length + 1.0))
        self.gains = tensor(automaton.gains)
        # The tilt of ending, as `[position, state]`.
        self.ending = tensor(by_length[:, None] + automaton.finals)
        moves = tensor(np.column_stack([np.arange(len(automaton.moves)), automaton.moves])).long()
        # The prior's probabilities, summed over visits, as `[position, state, class]`.
        self.sums = self.gains.new_zeros(prior.max_length + 1, *moves.shape)
        classes = pad(tensor(automaton.classes) + 1, (1, 0))
        self.table = TwistTable(classes, moves, self.sums.float())

    def observe(self, batch: Batch) -> None:
        """Add the prior's next-token distributions along these rollouts."""
        (_, states, classes), prior = self.sums.shape, self.prior
        floats = (batch.width + 1) * prior.floats_a_token
        for part in batch.chunks(max(1, batching_for(batch.device).floats_an_update // floats)):
            inputs, _, counted = prior.class_ids(part)
            masses = prior.trace(part).log_masses.exp().transpose(1, 2)[counted]
            by_class = masses.new_zeros(len(masses), classes)
            by_class.index_add_(1, self.table.classes, masses)
            places = self.table.states(inputs) + states * (counted.cumsum(0) - 1)
            self.sums.view(-1, classes).index_add_(0, places[counted], by_class.double())

    def _log_chances(self) -> Tensor:
        """Smoothed towards the position's mean, times how the state differs from such means."""
        overall = _normalised(self.sums.sum((0, 1)) + 1e-9)
        by_position = _normalised(self.sums.sum(1) + 1e-6 * overall)
        expected = self.sums.sum(2).T @ by_position
        by_state = (self.sums.sum(0) + SMOOTHING * overall) / (expected + SMOOTHING * overall)
        smoothed = self.sums + SMOOTHING * _normalised(by_position[:, None] * by_state)
        return _normalised(smoothed).log()

    def update_table(self) -> None:
        """The backward pass, where `value` is each state's log of the expected tilt to come."""
        log_chances, onward = self._log_chances(), self.table.moves[:, 1:]
        increments, value = torch.full_like(log_chances, -math.inf), self.ending[-1]
        increments[-1, :, 0] = value - value
        for position in reversed(range(len(increments) - 1)):
            ahead = torch.cat([self.ending[position, :, None], self.gains + value[onward]], 1)
            value = (log_chances[position] + ahead).logsumexp(1)
            increments[position] = ahead - value[:, None]
        self.table.increments.data = increments.float().nan_to_num(NEVER, neginf=NEVER)


def _normalised(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True)
