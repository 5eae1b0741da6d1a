"""Features as finite automata, and their sums."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from gamrl_ray.features.patterns import Pattern

MAX_STATES, MAX_MOVES = 4000, 50_000_000
# On the way to a minimal automaton, and for one over bytes, whose states are cheap.
MAX_EXPLORED = 40_000
State = TypeVar("State", bound=Hashable)


class NoAutomaton(Exception):
    """Says why a feature must go without one."""


@dataclass(frozen=True)
class Automaton:
    """From state 0, a sequence's value is its `gains`, plus `finals` and `by_length` at its end."""

    # Tokens that it cannot tell apart share a class.
    classes: np.ndarray
    # `[state, class]`
    moves: np.ndarray
    gains: np.ndarray
    finals: np.ndarray
    by_length: Callable[[np.ndarray], np.ndarray] = np.zeros_like

    @classmethod
    def of_length(cls, symbols: int, value: Callable[[np.ndarray], np.ndarray]) -> "Automaton":
        still = np.zeros((1, 1), dtype=np.int64)
        return cls(np.zeros(symbols, dtype=np.int64), still, 0.0 * still, np.zeros(1), value)

    @cached_property
    def has_gains(self) -> bool:
        return bool(self.gains.any())

    def values(self, tokens: np.ndarray) -> np.ndarray:
        """Of `tokens[sequence, position]`, padded with -1."""
        states = np.zeros(len(tokens), dtype=np.int64)
        total = self.by_length((tokens >= 0).sum(1).astype(float))
        for column in tokens.T:
            move = states, self.classes[column]
            total = total + np.where(column >= 0, self.gains[move], 0)
            states = np.where(column >= 0, self.moves[move], states)
        return np.asarray(total + self.finals[states])

    def scaled(self, factor: float, shift: float = 0.0) -> "Automaton":
        return replace(
            self,
            gains=factor * self.gains if self.has_gains else self.gains,
            finals=factor * self.finals + shift,
            by_length=lambda lengths: factor * self.by_length(lengths),
        )

    def skipping_first(self, token: int) -> "Automaton":
        """The same, but a sequence's first token is passed over if it is this one."""
        own = self.classes[token]
        classes = self.classes.copy()
        classes[token] = self.moves.shape[1]
        moves, gains = (
            np.column_stack([x, x[:, own]])[[0, *range(len(x))]]
            for x in (self.moves + 1, self.gains)
        )
        moves[0, -1], gains[0, -1] = 1, 0
        return Automaton(classes, moves, gains, np.append(self.finals[0], self.finals))

    def as_requirement(self) -> "Automaton":
        """-inf where the value is 0, and 0 elsewhere. It is a length, a count or a flag."""
        if self.by_length(np.ones(1)).any():
            return replace(self, by_length=lambda lengths: _ruling_out(self.by_length(lengths)))
        if not self.has_gains:
            return replace(self, finals=_ruling_out(self.finals))
        counted = len(self.moves)
        moves = np.vstack([self.moves, np.full_like(self.moves[0], counted)])
        moves[:-1][self.gains != 0] = counted
        finals = _ruling_out(np.arange(counted + 1) == counted)
        return Automaton(self.classes, moves, 0.0 * moves, finals)

    def __add__(self, other: "Automaton") -> "Automaton":
        """On the pairs of states that can be reached, merged where no sequence tells them apart."""
        own_lengths, other_lengths = self.by_length, other.by_length

        def by_length(lengths: np.ndarray) -> np.ndarray:
            return np.asarray(own_lengths(lengths) + other_lengths(lengths))

        for still, moving in ((self, other), (other, self)):
            if len(still.moves) == 1 and not still.has_gains:
                return replace(moving, finals=moving.finals + still.finals, by_length=by_length)
        width = other.moves.shape[1]
        pairs, classes = np.unique(self.classes * width + other.classes, return_inverse=True)
        own, others = np.divmod(pairs, width)
        first, second, moves = _reachable_pairs(self.moves[:, own], other.moves[:, others])
        gains = no_gains(moves)
        if self.has_gains or other.has_gains:
            gains = self.gains[first][:, own] + other.gains[second][:, others]
        finals = self.finals[first] + other.finals[second]
        return Automaton(classes, moves, gains, finals, by_length).minimised()

    def minimised(self) -> "Automaton":
        outputs = np.column_stack([self.finals, *[self.gains] * self.has_gains])
        moves, kept = minimal(self.moves, distinct_rows(outputs)[1])
        gains = self.gains[kept] if self.has_gains else no_gains(moves)
        # Classes that only the merged states told apart become one as well.
        columns, classes = distinct_rows(np.vstack([moves, *[gains] * self.has_gains]).T)
        moves, gains = (
            moves[:, columns],
            gains[:, columns] if self.has_gains else no_gains(moves[:, columns]),
        )
        return Automaton(classes[self.classes], moves, gains, self.finals[kept], self.by_length)

    def steps_to_accept(self) -> np.ndarray:
        """For each state, the fewest tokens after which a sequence may end, or inf."""
        steps = np.where(self.finals > -np.inf, 0.0, np.inf)
        edges = np.zeros((len(steps), len(steps)), dtype=bool)
        np.put_along_axis(edges, self.moves, True, 1)
        reached, count = steps == 0, 0
        while (reached := edges[:, reached].any(1) & np.isinf(steps)).any():
            steps[reached] = count = count + 1
        return steps


def no_gains(moves: np.ndarray) -> np.ndarray:
    """Zeros that take no memory."""
    return np.broadcast_to(0.0, moves.shape)


def _reachable_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
    """From two tables of moves on the same classes: each pair's two states, and its moves."""
    too_many = NoAutomaton(f"it would take over {MAX_EXPLORED:,} states, or {MAX_MOVES:,} moves")
    if len(first) * len(second) > MAX_MOVES:
        raise too_many
    numbers = np.full(len(first) * len(second), -1, dtype=np.int32)
    fresh, pairs, moves, count = np.zeros(1, dtype=np.int64), [], [], 0
    while len(fresh):
        numbers[fresh], count = count + np.arange(len(fresh)), count + len(fresh)
        if count > MAX_EXPLORED or count * first.shape[1] > MAX_MOVES:
            raise too_many
        following = (
            first[fresh // len(second)].astype(np.int32) * len(second) + second[fresh % len(second)]
        )
        pairs.append(fresh)
        moves.append(following)
        fresh = np.unique(following[numbers[following] < 0])
    return *np.divmod(np.concatenate(pairs), len(second)), numbers[np.concatenate(moves)]


def _ruling_out(values: np.ndarray) -> np.ndarray:
    return np.where(values != 0, 0.0, -np.inf)


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first stands, and each row's number among those."""
    numbers: dict[bytes, int] = {}
    found = (numbers.setdefault(x.tobytes(), len(numbers)) for x in np.ascontiguousarray(rows))
    index = np.fromiter(found, np.int64, len(rows))
    return np.unique(index, return_index=True)[1], index


def explore(
    start: State, successors: Callable[[State], Iterable[State]], most: int = MAX_STATES
) -> tuple[list[State], np.ndarray]:
    """The states that can be reached, and the moves between them by number."""
    states, numbers, moves = [start], {start: 0}, []
    for state in states:
        following = list(successors(state))
        for each in dict.fromkeys(following):
            if numbers.setdefault(each, len(states)) == len(states):
                states.append(each)
        if len(states) > most:
            raise NoAutomaton(f"it would take over {most:,} states")
        moves.append([numbers[each] for each in following])
    return states, np.array(moves)


def minimal(moves: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the states merged that no text tells apart (Moore), and the states that are kept.

    State 0 stays the start.
    """
    groups, count = outputs.astype(np.int32), 0
    while True:
        kept, index = distinct_rows(np.column_stack([groups, groups[moves]]))
        groups = index.astype(np.int32)
        if count == (count := len(kept)):
            return groups[moves[kept]], kept


def from_moves(moves: np.ndarray, accepts: Sequence[bool] | np.ndarray) -> Automaton:
    """A flag, from `moves[state, token]`."""
    columns, classes = distinct_rows(moves.T)
    own = moves[:, columns].astype(np.int64)
    return Automaton(classes, own, no_gains(own), np.array(accepts, dtype=float))


def matching(patterns: Sequence[Pattern], symbols: int, question: str) -> Automaton:
    """Whether a sequence `contains`, `starts` or `ends` with any of the patterns, or their `count`.

    A state has a bit for each prefix of a pattern that ends at the last token (shift-and).
    """
    places = [allowed for pattern in patterns for allowed in pattern]
    fits = [0] * symbols
    for place, allowed in enumerate(places):
        for token in allowed:
            fits[token] |= 1 << place
    masks = {mask: number for number, mask in enumerate(dict.fromkeys(fits))}
    ends = np.cumsum([len(pattern) for pattern in patterns]).tolist()
    firsts, lasts = sum(1 << x for x in [0, *ends[:-1]]), sum(1 << x - 1 for x in ends)
    is_lasting = question in ("contains", "starts")

    def successors(state: tuple[int, bool]) -> Iterable[tuple[int, bool]]:
        bits, may_begin = state
        for mask in masks:
            moved = ((bits << 1) & ~firsts | firsts * may_begin) & mask
            is_found = is_lasting and (bits | moved) & lasts
            yield (lasts, False) if is_found else (moved, question != "starts")

    states, moves = explore((0, True), successors)
    found = np.array([bits & lasts > 0 for bits, _ in states], dtype=float)
    classes = np.array([masks[mask] for mask in fits])
    if question == "count":
        return Automaton(classes, moves, found[moves], 0 * found)
    return Automaton(classes, moves, 0.0 * moves, found)
