"""Automata over a text's UTF-8 bytes, lifted to tokens. So they find a text however it is split."""

from collections.abc import Iterator, Sequence

import numpy as np

from gamrl_ray.features.automata import Automaton, NoAutomaton, explore, from_moves

MAX_MOVES = 10_000_000
# Digits, the underscore, and the alphabets that take one or two bytes, from Latin to Arabic.
WORD_CHARACTERS = "0-9A-Za-z_\u00c0-\u07ff"
_WORD_STARTS = {*b"_", *filter(lambda x: chr(x).isalnum(), range(128)), *range(0xC3, 0xE0)}
_CONTINUATIONS = range(0x80, 0xC0)


def whole_word(word: str) -> Automaton:
    """A state has a bit for each matched prefix, and whether the last character is a word's."""
    pattern = word.encode()
    fits = [sum(1 << n for n, own in enumerate(pattern) if own == byte) for byte in range(256)]
    whole, found = 1 << len(pattern) - 1, (-1, False)

    def successors(state: tuple[int, bool]) -> Iterator[tuple[int, bool]]:
        bits, in_word = state
        for byte in range(256):
            is_word = in_word if byte in _CONTINUATIONS else byte in _WORD_STARTS
            is_found = state == found or (bits & whole and not is_word)
            yield found if is_found else ((bits << 1 | (not in_word)) & fits[byte], is_word)

    states, moves = explore((0, False), successors)
    return from_moves(moves, [bool(bits & whole) for bits, _ in states])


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
