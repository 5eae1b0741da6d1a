"""Data goes to standard output. Progress and messages go to standard error."""

import sys

from rich.console import Console

errors = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
