"""What this user has named before, kept outside any run, as Jupyter keeps notebooks' signatures."""

import os
from contextlib import suppress
from pathlib import Path

from gamrl_ray.storage import digest

# For a home folder that cannot be written to.
_in_this_process: set[Path] = set()


def _mark(entry: object) -> Path:
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    return Path(data, "gamrl-ray", "trusted", digest(entry))


def remember(entry: object) -> None:
    if (mark := _mark(entry)) not in _in_this_process:
        _in_this_process.add(mark)
        with suppress(OSError):
            mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.touch()


def is_remembered(entry: object) -> bool:
    mark = _mark(entry)
    return mark in _in_this_process or mark.exists()
