"""Searching with a user's regular expression, in bounded time and memory."""

import functools
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress

import regex

from gamrl_ray.errors import UserError, require
from gamrl_ray.features.automata import NoAutomaton
from gamrl_ray.features.regex_automaton import CharacterAutomaton, compiled

# The engine unrolls each counted repeat, at about 300 bytes a turn.
MOST_REPEATS = 100_000
SPARE_SECONDS = 2.0


@functools.lru_cache(maxsize=256)
def _automaton_or_reason(pattern: str) -> CharacterAutomaton | str:
    try:
        return compiled(pattern)
    except (NoAutomaton, RecursionError) as reason:
        return str(reason)


class RegularExpression:
    """Python's syntax, run by its automaton or else by the regex package, which can be stopped."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        try:
            re.compile(pattern)
            counts = [(bool(group), int(n)) for group, n in re.findall(r"(\)?)\{(\d+)", pattern)]
            repeats = math.prod(max(n, 1) for of_group, n in counts if of_group)
            repeats *= max((n for of_group, n in counts if not of_group), default=1) or 1
            require(repeats <= MOST_REPEATS, f"it repeats past the limit of {MOST_REPEATS:,} times")
            self._compiled = regex.compile(pattern)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise UserError(str(error)) from None

    def automaton(self) -> CharacterAutomaton:
        if isinstance(found := _automaton_or_reason(self.pattern), str):
            raise NoAutomaton(found)
        return found

    def all_in(self, text: str) -> list[str]:
        try:
            return [each[0] for each in self._compiled.finditer(text, timeout=SPARE_SECONDS)]
        except TimeoutError:
            raise UserError(
                f"{self.pattern} backtracks too much: avoid a repeat inside a repeat"
            ) from None

    def found_in(self, texts: Sequence[str]) -> list[bool]:
        with suppress(NoAutomaton):
            return self.automaton().found_in(texts)
        # Each text adds enough time for a search that is quadratic in its length.
        found, deadline = [], math.inf
        for text in texts:
            now, allowance = time.process_time(), 2e-4 + 2e-8 * len(text) ** 2
            deadline = min(deadline, now + SPARE_SECONDS) + allowance
            try:
                found.append(bool(self._compiled.search(text, timeout=max(deadline - now, 0))))
            except TimeoutError:
                raise UserError(
                    f"regex:{self.pattern} backtracks too much: avoid a repeat inside a repeat"
                ) from None
        return found
