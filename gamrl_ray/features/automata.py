"""Features as finite automata, and their sums."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from gamrl_ray.features.patterns import Pattern

MAX_STATES, MAX_MOVES = 4000, 10_000_000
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
            gains=factor * self.gains,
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
        if not self.gains.any():
            return replace(self, finals=_ruling_out(self.finals))
        counted = len(self.moves)
        moves = np.vstack([self.moves, np.full_like(self.moves[0], counted)])
        moves[:-1][self.gains != 0] = counted
        finals = _ruling_out(np.arange(counted + 1) == counted)
        return Automaton(self.classes, moves, 0.0 * moves, finals)

    def __add__(self, other: "Automaton") -> "Automaton":
        """On the pairs of states that can be reached."""
        pairs, classes = _distinct_rows(np.stack([self.classes, other.classes], 1))
        own, others, size = pairs[:, 0], pairs[:, 1], len(other.moves)

        def successors(state: int) -> list[int]:
            first, second = self.moves[state // size, own], other.moves[state % size, others]
            return list((size * first + second).tolist())

        states, moves = explore(0, successors)
        first, second = np.divmod(states, size)
        return Automaton(
            classes,
            moves,
            self.gains[first][:, own] + other.gains[second][:, others],
            self.finals[first] + other.finals[second],
            lambda lengths: self.by_length(lengths) + other.by_length(lengths),
        )


def _ruling_out(values: np.ndarray) -> np.ndarray:
    return np.where(values != 0, 0.0, -np.inf)


def _distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, index = np.unique(rows, axis=0, return_inverse=True)
    return distinct, index.ravel()


def explore(
    start: State, successors: Callable[[State], Iterable[State]]
) -> tuple[list[State], np.ndarray]:
    """The states that can be reached, and the moves between them by number."""
    states, numbers, moves = [start], {start: 0}, []
    for state in states:
        following = list(successors(state))
        for each in dict.fromkeys(following):
            if numbers.setdefault(each, len(states)) == len(states):
                states.append(each)
        if len(states) > MAX_STATES:
            raise NoAutomaton(f"it would take over {MAX_STATES:,} states")
        moves.append([numbers[each] for each in following])
    return states, np.array(moves)


def minimal(moves: np.ndarray, accepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the states merged that no text tells apart (Moore). State 0 stays the start."""
    groups, count = accepts.astype(np.int64), 0
    while count != (count := len(np.unique(groups))):
        groups = _distinct_rows(np.column_stack([groups, groups[moves]]))[1]
    kept = np.sort(np.unique(groups, return_index=True)[1])
    return np.argsort(groups[kept])[groups[moves[kept]]], accepts[kept]


def from_moves(moves: np.ndarray, accepts: Sequence[bool] | np.ndarray) -> Automaton:
    """A flag, from `moves[state, token]`."""
    columns, classes = _distinct_rows(moves.T)
    return Automaton(classes, columns.T, 0.0 * columns.T, np.array(accepts, dtype=float))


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
