"""A regular expression's search, as an automaton over characters.

Python's own parser reads the pattern, and its own engine says which characters each class has. So
the automaton agrees with `re`, which libraries with a parser of their own do not: they read `a{}b`
and `[\\D\\S]` otherwise, and take `\\w` for ASCII.
"""

import functools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from gamrl_ray.features.automata import (
    MAX_MOVES,
    Automaton,
    NoAutomaton,
    explore,
    from_moves,
    minimal,
)

# These have no public names. The property test against `re` guards their use.
_PARSER: Any = import_module("re._parser")
_COMPILER: Any = import_module("re._compiler")
MOST_NODES, MOST_WORK = 20_000, 5_000_000
ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
# What a path through `$` has promised: nothing, that a last line break follows, or the end.
FREE, BEFORE_LAST_BREAK, AT_END = range(3)
# Of a character, for anchors: whether it is a line break, a word's, and a word's in ASCII.
Traits = tuple[bool, ...]
TRAITS = ((r"\n", re.UNICODE), (r"\w", re.UNICODE), (r"\w", re.ASCII))


@dataclass(frozen=True)
class CharacterAutomaton:
    # Code points from `edges[i]` up to the next edge have class `classes[i]`.
    edges: np.ndarray
    classes: np.ndarray
    # `[state, class]`, and `[state]`.
    moves: np.ndarray
    accepts: np.ndarray

    def classes_of(self, code_points: np.ndarray) -> np.ndarray:
        return np.asarray(self.classes[self.edges.searchsorted(code_points, "right") - 1])

    def after(self, states: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        """From each of the `states` through each text, as `[text, state]`."""
        joined = "".join(texts).encode("utf-32-le", "surrogatepass")
        classes = self.classes_of(np.frombuffer(joined, np.uint32))
        lengths = np.array([len(text) for text in texts], dtype=np.int64)
        starts, reached = lengths.cumsum() - lengths, np.tile(states, (len(texts), 1))
        for place in range(lengths.max(initial=0)):
            (rows,) = np.nonzero(lengths > place)
            reached[rows] = self.moves[reached[rows], classes[starts[rows] + place, None]]
        return reached

    def found_in(self, texts: Sequence[str]) -> list[bool]:
        return list(self.accepts[self.after(np.zeros(1, dtype=np.int64), texts)[:, 0]].tolist())

    def over(self, symbols: Sequence[str], separator: str = "") -> Automaton:
        states = np.arange(len(self.moves))
        if len(states) * len(symbols) > MAX_MOVES:
            raise NoAutomaton(f"its {len(states):,} states are too many")
        # A state of its own for the start, since only later words have a space before them.
        sources = np.concatenate([[0], self.after(states, [separator])[0]])
        return from_moves(self.after(sources, symbols).T + 1, [self.accepts[0], *self.accepts])


@functools.cache
def _every_character() -> str:
    points = np.arange(sys.maxunicode + 1, dtype="<u4")
    return points.tobytes().decode("utf-32-le", "surrogatepass")


@functools.lru_cache(maxsize=1024)
def _spans(operation: Any, argument: Any, flags: int) -> tuple[int, ...]:
    """Where each run of the code points that one item matches begins and ends."""
    if operation.name == "LITERAL" and not flags & re.IGNORECASE:
        return argument, argument + 1
    runs = _PARSER.parse("x+", flags)
    runs[0][1][2][0] = operation, argument
    matches = _COMPILER.compile(runs, flags).finditer(_every_character())
    return tuple(edge for match in matches for edge in match.span())


class _Nfa:
    """Thompson's construction. Node 0 is the match."""

    def __init__(self) -> None:
        # Each node's test, if it has one, and the nodes that follow it.
        self.tests: list[int | tuple[str, int] | None] = [None]
        self.following: list[list[int]] = [[]]
        # The distinct sets of characters, which a test that is a number refers to.
        self.sets: dict[tuple[int, ...], int] = {}

    def _node(self, test: int | tuple[str, int] | None, following: list[int]) -> int:
        if len(self.tests) > MOST_NODES:
            raise NoAutomaton("its expression repeats too often")
        self.tests.append(test)
        self.following.append(following)
        return len(self.tests) - 1

    def set_of(self, item: tuple[Any, Any], flags: int) -> int:
        operation, argument = item
        spans = _spans(operation, tuple(argument) if operation.name == "IN" else argument, flags)
        return self.sets.setdefault(spans, len(self.sets))

    def add(self, items: Iterable[Any], flags: int, then: int) -> int:
        """The node that matches the parsed `items`, and goes on to `then`."""
        for operation, argument in reversed(list(items)):
            then = self._add_item(operation, argument, flags, then)
        return then

    def _add_item(self, operation: Any, argument: Any, flags: int, then: int) -> int:
        if operation.name in ONE_CHARACTER:
            return self._node(self.set_of((operation, argument), flags), [then])
        if operation.name == "AT":
            return self._node((argument.name, flags), [then])
        if operation.name == "BRANCH":
            return self._node(None, [self.add(each, flags, then) for each in argument[1]])
        if operation.name == "SUBPATTERN":
            _, on, off, items = argument
            return self.add(items, _COMPILER._combine_flags(flags, on, off), then)
        if operation.name not in ("MAX_REPEAT", "MIN_REPEAT"):
            raise NoAutomaton("it has a lookaround, a backreference or an atomic group")
        (least, most, items), start = argument, then
        if most == _PARSER.MAXREPEAT:
            start = self._node(None, [then])
            self.following[start].append(self.add(items, flags, start))
        else:
            for _ in range(most - least):
                start = self._node(None, [then, self.add(items, flags, start)])
        for _ in range(least):
            start = self._node(None, [self.add(items, flags, start)])
        return start

    def closure(
        self, paths: Iterable[tuple[int, int]], before: Traits, after: Traits
    ) -> set[tuple[int, int]]:
        """The nodes, each with its promise, that are reached between two characters."""
        reached, waiting = set(), list(paths)
        while waiting:
            if (path := waiting.pop()) in reached:
                continue
            reached.add(path)
            (node, promise), test = path, self.tests[path[0]]
            if test is None or (isinstance(test, tuple) and _holds(*test, before, after)):
                waiting += [(each, promise) for each in self.following[node]]
            elif isinstance(test, tuple) and test[0] == "AT_END" and after[0]:
                waiting += [(each, BEFORE_LAST_BREAK) for each in self.following[node]]
        return reached


def _holds(anchor: str, flags: int, before: Traits, after: Traits) -> bool:
    """A text's start and end have no traits."""
    if "BOUNDARY" in anchor:
        if not (before or after):  # Python's versions differ on the empty text
            return anchor == "AT_NON_BOUNDARY" and bool(re.match(r"\B", ""))
        word = 2 if flags & re.ASCII else 1
        is_boundary = bool(before and before[word]) != bool(after and after[word])
        return is_boundary == (anchor == "AT_BOUNDARY")
    side = before if "BEGINNING" in anchor else after
    return not side or (side[0] and bool(flags & re.MULTILINE) and "STRING" not in anchor)


def compiled(pattern: str) -> CharacterAutomaton:
    nfa, tree = _Nfa(), _PARSER.parse(pattern)
    start = nfa.add(tree, tree.state.flags, 0)
    anchors = {test[0] for test in nfa.tests if isinstance(test, tuple)}
    # Telling a word's characters apart costs states, so it is done only for \b and \B.
    wanted = TRAITS if any("BOUNDARY" in each for each in anchors) else TRAITS[:1]
    trait_sets = [nfa.set_of(_PARSER.parse(text)[0], flags) for text, flags in wanted]
    edges = np.unique([0, *(edge for spans in nfa.sets for edge in spans)])
    inside = np.stack([np.searchsorted(spans, edges, "right") % 2 == 1 for spans in nfa.sets], 1)
    members, classes = np.unique(inside, axis=0, return_inverse=True)
    moves, accepts = _determinised(nfa, start, members.tolist(), trait_sets)
    moves, kept = minimal(moves, accepts)
    return CharacterAutomaton(edges, classes.ravel(), moves.astype(np.int64), accepts[kept])


def _determinised(
    nfa: _Nfa, start: int, members: list[list[bool]], trait_sets: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """A state is the paths under way and the last character's traits, or None after a match."""
    State = tuple[frozenset[tuple[int, int]], Traits] | None
    work = 0

    def successors(state: State) -> Iterator[State]:
        nonlocal work
        closures: dict[Traits, set[tuple[int, int]]] = {}
        for member in members:
            traits = tuple(member[each] for each in trait_sets)
            if state is not None and traits not in closures:
                open_paths = [path for path in state[0] if path[1] != AT_END]
                closures[traits] = nfa.closure([*open_paths, (start, FREE)], state[1], traits)
            if state is None or (0, FREE) in closures[traits]:
                yield None
                continue
            if (work := work + len(closures[traits])) > MOST_WORK:
                raise NoAutomaton("its expression takes too long to compile")
            moved = (
                (nfa.following[node][0] if node else 0, AT_END if promise else FREE)
                for node, promise in closures[traits]
                if not node or (isinstance(test := nfa.tests[node], int) and member[test])
            )
            yield frozenset(moved), traits

    first: State = frozenset(), ()
    states, moves = explore(first, successors)
    ends = (x and nfa.closure([*x[0], (start, FREE)], x[1], ()) for x in states)
    return moves, np.array([end is None or any(not node for node, _ in end) for end in ends])
