"""A regular expression's search, as an automaton over a vocabulary's tokens."""

import functools
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gamrl_ray.features.automata import MAX_MOVES, MAX_STATES, Automaton, NoAutomaton, from_moves
from gamrl_ray.storage import Json

COMPILER, SECONDS = Path(__file__).with_name("regex_compiler.py"), 10
ANYTHING = "(?:.|\n)*"
# An escape, a class of characters, or one character.
PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# interegular reads these differently from Python, or not at all.
UNSOUND = re.compile(r"\(\?(?!:)|[*+?}]\+|\[\^?\]|\[:")
BY_SCRIPT = re.compile(r"\\[wWdDsS]")


def _whole_text(pattern: str) -> str:
    """An expression that matches all of a text wherever `pattern` is found in it."""
    branches, depth = [list[str]()], 0
    for piece in PIECE.findall(pattern):
        depth += {"(": 1, ")": -1}.get(piece, 0)
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    for pieces in branches:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else [ANYTHING, *pieces]
        # Python's $ also matches before a last line break.
        pieces[:] = [*pieces[:-1], "\n?"] if pieces[-1:] == ["$"] else [*pieces, ANYTHING]
    return "|".join(map("".join, branches))


@functools.cache
def _compiled(pattern: str) -> Json | None:
    command, given = [sys.executable, "-P", str(COMPILER)], json.dumps(_whole_text(pattern))
    try:
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return None if done.returncode else dict(json.loads(done.stdout))


def searching(pattern: str, symbols: Sequence[str], separator: str = "") -> Automaton:
    text = "".join(symbols)
    is_plain = text.isascii() and text.isprintable()
    is_sound = not (UNSOUND.search(pattern) or (BY_SCRIPT.search(pattern) and not is_plain))
    if not is_sound or (machine := _compiled(pattern)) is None:
        raise NoAutomaton("its expression cannot be compiled")
    by_character, keys, accepts = np.array(machine["moves"]), machine["keys"], machine["accepts"]
    if len(accepts) >= MAX_STATES or len(accepts) * len(symbols) > MAX_MOVES:
        raise NoAutomaton(f"its {len(accepts):,} states are too many")

    def after(states: np.ndarray, characters: str) -> np.ndarray:
        for character in characters:
            states = by_character[states, keys.get(character, keys[""])]
        return states

    # A state of its own for the start, since only later words have a space before them.
    states = np.concatenate([[0], after(np.arange(len(accepts)), separator)])
    moves = np.stack([after(states, symbol) + 1 for symbol in symbols], 1)
    return from_moves(moves, [accepts[0], *accepts])
