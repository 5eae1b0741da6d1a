"""Automata over a text's UTF-8 bytes, lifted to tokens. So they find a text however it is split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gamrl_ray.features.automata import MAX_MOVES, Automaton, NoAutomaton, explore, from_moves

# Digits, the underscore, and the alphabets that take one or two bytes, from Latin to Arabic.
WORD_CHARACTERS = "0-9A-Za-z_\u00c0-\u07ff"
_ASCII = {*b"_", *filter(lambda byte: chr(byte).isalnum(), range(128))}
_FIRST_BYTES, _SECOND_BYTES = range(0xC3, 0xE0), range(0x80, 0xC0)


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
