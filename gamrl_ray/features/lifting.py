"""Automata over a text's UTF-8 bytes, lifted to tokens. So they find a text however it is split."""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gamrl_ray.features.automata import (
    MAX_EXPLORED,
    MAX_MOVES,
    Automaton,
    NoAutomaton,
    distinct_rows,
    explore,
    from_moves,
    no_gains,
)
from gamrl_ray.features.regex_automaton import CharacterAutomaton

# Digits, the underscore, and the alphabets that take one or two bytes, from Latin to Arabic.
WORD_CHARACTERS = "0-9A-Za-z_\u00c0-\u07ff"
_ASCII = {*b"_", *filter(lambda byte: chr(byte).isalnum(), range(128))}
_FIRST_BYTES, _SECOND_BYTES = range(0xC3, 0xE0), range(0x80, 0xC0)
_BYTES = [bytes([each]) for each in range(256)]


# In place of a class, for what UTF-8 does not allow.
INVALID = -1


class _Place(NamedTuple):
    # The prefixes of words that end here.
    matched: frozenset[bytes] = frozenset()
    follows_word: bool = False
    # After a letter's first byte. If no second one comes, it was no letter.
    in_letter: bool = False
    # A word stands just before that byte.
    is_waiting: bool = False


def whole_words(words: Iterable[str]) -> Automaton:
    """Whether a text has any of them."""
    patterns = {word.encode() for word in words}
    prefixes = {each[:end] for each in patterns for end in range(1, len(each) + 1)}
    if len(prefixes) > MAX_EXPLORED:
        raise NoAutomaton(f"its words have over {MAX_EXPLORED:,} distinct beginnings")
    found, used = _Place(is_waiting=True), set().union(*patterns)

    def after(place: _Place, byte: int) -> _Place:
        is_word = byte in _ASCII or (place.in_letter and byte in _SECOND_BYTES)
        is_whole, opens = not patterns.isdisjoint(place.matched), byte in _FIRST_BYTES
        if place == found or (is_whole and not (is_word or opens)):
            return found
        if place.is_waiting and byte not in _SECOND_BYTES:
            return found
        begun = place.matched if place.follows_word else (*place.matched, b"")
        matched = frozenset(prefixes.intersection([each + _BYTES[byte] for each in begun]))
        return _Place(matched, is_word, opens, is_whole and opens)

    # Bytes that no word has differ only in their kind, so one of each kind is explored.
    kinds = [
        [x if x in used else -1, x in _ASCII, x in _FIRST_BYTES, x in _SECOND_BYTES]
        for x in range(256)
    ]
    examples, classes = distinct_rows(np.array(kinds))
    tried = examples.tolist()
    places, moves = explore(
        _Place(), lambda place: (after(place, x) for x in tried), 2 * MAX_EXPLORED
    )
    accepts = np.array([x.is_waiting or not patterns.isdisjoint(x.matched) for x in places])
    return Automaton(classes, moves, no_gains(moves), accepts.astype(float)).minimised()


def over_utf8(automaton: CharacterAutomaton) -> Automaton:
    """Bytes that are no character read as U+FFFD, as they do when the text is decoded."""
    by_point = automaton.classes_of(np.arange(2**21)).astype(np.int16)
    by_point[0xD800:0xE000] = by_point[sys.maxunicode + 1 :] = INVALID
    moves, broken = automaton.moves.tolist(), int(by_point[0xFFFD])

    @functools.cache
    def parts(block: bytes) -> list[bytes | int]:
        return _split(np.frombuffer(block, np.int16), 64)

    # A first byte leaves a block of code points, and each further byte one of its 64 parts.
    firsts = [*_split(by_point[:128], 128), *[INVALID] * 64]
    for shortest, end, count in ((0x80, 0x800, 32), (0x800, 2**16, 16), (2**16, 2**21, 8)):
        firsts += _split(np.where(np.arange(end) < shortest, INVALID, by_point[:end]), count)
    firsts += [INVALID] * 8

    def after(state: int, block: bytes, byte: int) -> tuple[int, bytes]:
        part = parts(block)[byte - 0x80] if block and byte in _SECOND_BYTES else INVALID
        if part == INVALID:
            state, part = moves[state][broken] if block else state, firsts[byte]
        if isinstance(part, bytes):
            return state, part
        return moves[state][broken if part == INVALID else part], b""

    places, table = explore(
        (0, b""), lambda place: (after(*place, x) for x in range(256)), MAX_EXPLORED
    )
    ends = [moves[state][broken] if block else state for state, block in places]
    return from_moves(table, automaton.accepts[ends]).minimised()


def _split(classes: np.ndarray, count: int) -> list[bytes | int]:
    """Each part is one character's class, INVALID, or the classes of a block of characters."""
    rows = classes.astype(np.int16).reshape(count, -1)
    return [int(x[0]) if len(x) == 1 or x.max() == INVALID else x.tobytes() for x in rows]


def lifted(automaton: Automaton, pieces: Sequence[bytes]) -> Automaton:
    """A token's effect is its next state from each state. Tokens that have the same are a class.

    Effects are built a byte at a time, once for all the tokens whose beginnings have the same.
    """
    (states, width), lengths = automaton.moves.shape, np.fromiter(map(len, pieces), np.int64)
    starts = lengths.cumsum() - lengths
    text = automaton.classes[np.frombuffer(b"".join(pieces), np.uint8)]
    by_class = np.ascontiguousarray(automaton.moves.T, np.min_scalar_type(-states))
    # Each effect's next states and, if there are any, its gains.
    effects = [np.arange(states, dtype=by_class.dtype)]
    gained = [np.zeros(states * automaton.has_gains)]
    numbers = {effects[0].tobytes() + gained[0].tobytes(): 0}

    def extended(number: int, byte_class: int) -> int:
        effect, gain = by_class[byte_class].take(effects[number]), gained[number]
        if automaton.has_gains:
            gain = gain + automaton.gains[effects[number], byte_class]
        if (own := numbers.setdefault(effect.tobytes() + gain.tobytes(), len(effects))) == len(
            effects
        ):
            effects.append(effect)
            gained.append(gain)
        if len(effects) * states > 4 * MAX_MOVES:
            raise NoAutomaton(f"its {states:,} states are too many for this vocabulary")
        return own

    of_token, tokens = np.zeros(len(pieces), dtype=np.int64), np.arange(len(pieces))
    for place in range(lengths.max()):
        tokens = tokens[lengths[tokens] > place]
        steps, index = np.unique(
            of_token[tokens] * width + text[starts[tokens] + place], return_inverse=True
        )
        of_token[tokens] = np.array([extended(*divmod(step, width)) for step in steps.tolist()])[
            index
        ]
    used, classes = np.unique(of_token, return_inverse=True)
    if len(used) * states > MAX_MOVES:
        raise NoAutomaton(f"its {states:,} states are too many for this vocabulary")
    moves = np.stack([effects[each] for each in used], 1).astype(np.int32)
    gains = np.stack([gained[each] for each in used], 1) if automaton.has_gains else no_gains(moves)
    return Automaton(classes, moves, gains, automaton.finals)
