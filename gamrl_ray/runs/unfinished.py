"""What a single run keeps in its folder until it ends, so that the same command carries on."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from gamrl_ray.checkpoints import Checkpoints, checkpointing, read_checkpoint
from gamrl_ray.console import say
from gamrl_ray.errors import DamagedFileError
from gamrl_ray.results.records import RESULTS_VERSION
from gamrl_ray.storage import Bundle


@dataclass(frozen=True)
class Unfinished:
    # Without a folder, nothing is kept.
    out: Path | None
    run_id: str
    seconds: float

    def _folder(self) -> Path:
        return Path(self.out or "", "checkpoints", f"{self.run_id}-{RESULTS_VERSION}")

    def checkpointing(self, name: str) -> AbstractContextManager[None]:
        if self.out is None:
            return checkpointing(None)
        path = self._folder() / f"{name}.safetensors"
        if stored := read_checkpoint(path, say):
            say(f"Carrying on from the {name}'s checkpoint")
        return checkpointing(Checkpoints(lambda bundle: bundle.write(path), stored, self.seconds))

    def prepared(self, prepare: Callable[[], Bundle]) -> Bundle:
        if self.out is None:
            return prepare()
        path, started = self._folder() / "prepared.safetensors", time.monotonic()
        with suppress(FileNotFoundError, DamagedFileError):
            return Bundle.read(path)
        with self.checkpointing("prior"):
            prepared = prepare()
        if time.monotonic() - started >= self.seconds / 10:
            prepared.write(path)
        return prepared

    def remove(self) -> None:
        for name in ("prepared", "prior", "policy"):
            (self._folder() / f"{name}.safetensors").unlink(missing_ok=True)
        for folder in (self._folder(), self._folder().parent):
            with suppress(OSError):  # it is not there, or holds something else
                folder.rmdir()
