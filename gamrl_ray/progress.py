"""Signs of life from slow work, as plain lines that suit a terminal and a log file alike."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from gamrl_ray.console import say

SECONDS_BETWEEN_LINES = 5.0


@dataclass
class _Voice:
    say: Callable[[str], None]
    stage: str = ""
    spoke: float = field(default_factory=time.monotonic)


_voice: ContextVar[_Voice | None] = ContextVar("voice", default=None)


@contextmanager
def showing(sink: Callable[[str], None] | None = None) -> Iterator[None]:
    """Outside this, progress goes nowhere. By default it goes where it went, or to the terminal."""
    token = _voice.set(_Voice(sink) if sink else _voice.get() or _Voice(say))
    try:
        yield
    finally:
        _voice.reset(token)


@contextmanager
def stage(name: str) -> Iterator[None]:
    voice = _voice.get() or _Voice(say)
    before, voice.stage = voice.stage, name
    try:
        yield
    finally:
        voice.stage = before


def tell(text: str) -> None:
    """Unlike a note, this is never left out."""
    if voice := _voice.get():
        voice.say(text)


def note(text: str) -> None:
    """Cheap enough for an inner loop, since it seldom speaks."""
    if (voice := _voice.get()) and time.monotonic() >= voice.spoke + SECONDS_BETWEEN_LINES:
        voice.spoke = time.monotonic()
        voice.say(f"{voice.stage}: {text}" if voice.stage else text)
