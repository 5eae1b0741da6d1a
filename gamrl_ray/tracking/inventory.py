"""What W&B already has of a sweep. Online, only the server's word counts."""

import re
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from gamrl_ray.storage import digest
from gamrl_ray.tracking.content import RunContents


class OfflineInventory:
    """A list of the runs that were written whole, which an offline run's files do not show."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "wandb" / f"sent-{digest('offline')}.txt"
        self.stamps = set(self.path.read_text().split()) if self.path.exists() else set()

    def forget(self) -> None:
        """Nothing else changes this list."""

    def id_for(self, name: str) -> str:
        return name

    def has(self, name: str, stamp: str, wanted: RunContents) -> bool:
        return stamp in self.stamps

    def note(self, stamp: str) -> None:
        self.stamps.add(stamp)
        with self.path.open("a") as file:
            file.write(stamp + "\n")


class OnlineInventory:
    """A run's id on the server is its name here, with or without a random suffix."""

    def __init__(self, list_runs: Callable[[], Iterable[tuple[str, RunContents]]]) -> None:
        self._list_runs, self._lock = list_runs, threading.Lock()
        self._runs: dict[str, dict[str, RunContents]] | None = None

    def forget(self) -> None:
        with self._lock:
            self._runs = None

    def id_for(self, name: str) -> str:
        copies = self._copies(name)
        if not copies:
            # It may have been deleted, and W&B never takes a deleted run's id again.
            copies[f"{name}--{secrets.token_hex(3)}"] = RunContents()
        return max(copies, key=lambda each: copies[each].rows)

    def has(self, name: str, stamp: str, wanted: RunContents) -> bool:
        return any(copy.covers(wanted) for copy in self._copies(name).values())

    def note(self, stamp: str) -> None:
        """That a run was sent does not mean that it arrived."""

    def _copies(self, name: str) -> dict[str, RunContents]:
        with self._lock:
            if self._runs is None:
                runs: dict[str, dict[str, RunContents]] = defaultdict(dict)
                for run_id, contents in self._list_runs():
                    runs[re.sub(r"--[0-9a-f]+$", "", run_id)][run_id] = contents
                self._runs = runs
            return self._runs[name]
