"""Data goes to standard output. Progress and messages go to standard error."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

errors = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def terminating_like_ctrl_c() -> Iterator[None]:
    """Schedulers and clouds stop a job with SIGTERM."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
