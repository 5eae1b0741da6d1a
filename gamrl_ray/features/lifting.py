"""Automata over a text's UTF-8 bytes, lifted to tokens. So they find a text however it is split."""

import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gamrl_ray.features.automata import (
    MAX_MOVES,
    Automaton,
    NoAutomaton,
    explore,
    from_moves,
    minimal,
)
from gamrl_ray.features.regex_automaton import CharacterAutomaton

# Digits, the underscore, and the alphabets that take one or two bytes, from Latin to Arabic.
WORD_CHARACTERS = "0-9A-Za-z_\u00c0-\u07ff"
_ASCII = {*b"_", *filter(lambda byte: chr(byte).isalnum(), range(128))}
_FIRST_BYTES, _SECOND_BYTES = range(0xC3, 0xE0), range(0x80, 0xC0)


# In place of a class, for what UTF-8 does not allow.
INVALID = -1


class _Place(NamedTuple):
    # A bit for each prefix of the word that ends here.
    matched: int = 0
    follows_word: bool = False
    # After a letter's first byte. If no second one comes, it was no letter.
    in_letter: bool = False
    # The word stands just before that byte.
    is_waiting: bool = False


def whole_word(word: str) -> Automaton:
    pattern = word.encode()
    fits = [sum(1 << n for n, own in enumerate(pattern) if own == byte) for byte in range(256)]
    whole, found = 1 << len(pattern) - 1, _Place(-1)

    def after(place: _Place, byte: int) -> _Place:
        is_word = byte in _ASCII or (place.in_letter and byte in _SECOND_BYTES)
        is_whole, opens = bool(place.matched & whole), byte in _FIRST_BYTES
        if place == found or (is_whole and not (is_word or opens)):
            return found
        if place.is_waiting and byte not in _SECOND_BYTES:
            return found
        matched = (place.matched << 1 | (not place.follows_word)) & fits[byte]
        return _Place(matched, is_word, opens, is_whole and opens)

    places, moves = explore(_Place(), lambda place: (after(place, byte) for byte in range(256)))
    return from_moves(moves, [bool(x.matched & whole) or x.is_waiting for x in places])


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

    places, table = explore((0, b""), lambda place: (after(*place, x) for x in range(256)))
    ends = [moves[state][broken] if block else state for state, block in places]
    return from_moves(*minimal(table, automaton.accepts[ends]))


def _split(classes: np.ndarray, count: int) -> list[bytes | int]:
    """Each part is one character's class, INVALID, or the classes of a block of characters."""
    rows = classes.astype(np.int16).reshape(count, -1)
    return [int(x[0]) if len(x) == 1 or x.max() == INVALID else x.tobytes() for x in rows]


def lifted(automaton: Automaton, pieces: Sequence[bytes]) -> Automaton:
    states = len(automaton.moves)
    if states * len(pieces) > MAX_MOVES:
        raise NoAutomaton(f"its {states:,} states are too many for this vocabulary")
    lengths = np.array([len(piece) for piece in pieces])
    starts = lengths.cumsum() - lengths
    text = automaton.classes[np.frombuffer(b"".join(pieces), np.uint8)]
    moves = np.tile(np.arange(states), (len(pieces), 1))
    gains = np.zeros(moves.shape)
    for place in range(lengths.max()):
        (tokens,) = np.nonzero(lengths > place)
        move = moves[tokens], text[starts[tokens] + place, None]
        gains[tokens] += automaton.gains[move]
        moves[tokens] = automaton.moves[move]
    rows, classes = np.unique(np.hstack([moves, gains]), axis=0, return_inverse=True)
    moves, gains = rows[:, :states].T.astype(np.int64), rows[:, states:].T
    return Automaton(classes.ravel(), moves, gains, automaton.finals)
