"""Keeping a sweep's mirror up to date from a process of its own, which the sweep never waits for.

That process copies until its standard input closes, and then once more.
"""

import os
import subprocess
import sys
import threading
import time

from gamrl_ray.console import say
from gamrl_ray.errors import UserError
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.mirror import Mirror, Unreachable

SECONDS_BETWEEN_COPIES, STALL_SECONDS = 3.0, 30.0
SLOWEST_BYTES_A_SECOND, WHOLE = 250_000, "whole"


class Mirroring:
    def __init__(self, folder: SweepFolder, uri: str | None) -> None:
        self.folder, self.uri = folder, uri
        self._copier: subprocess.Popen[str] | None = None
        self._heard, self._is_troubled = time.monotonic(), False

    def pull(self) -> None:
        try:
            if self.uri and Mirror(self.uri).pull(self.folder):
                say(f"Carrying on from {self.uri}")
        except Unreachable as error:
            say(f"warning: {error}; the sweep goes on from {self.folder.path} alone")

    def start(self) -> None:
        """Call once the plan is stored."""
        if self.uri:
            self._copier = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self.folder.path.absolute(), self.uri],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            threading.Thread(target=self._listen, args=[self._copier], daemon=True).start()

    def _listen(self, copier: subprocess.Popen[str]) -> None:
        for line in map(str.strip, copier.stdout or []):
            if line.isdigit():  # a file's size, and a large one is slow without being stalled
                self._heard = (
                    max(self._heard, time.monotonic()) + int(line) / SLOWEST_BYTES_A_SECOND
                )
            elif line == WHOLE:
                self._heard = time.monotonic()
                if self._is_troubled:
                    self._is_troubled = False
                    say(f"{self.uri} has caught up")
            elif not self._is_troubled:
                self._is_troubled = True
                say(f"warning: {line}; the sweep goes on, and the mirror is behind")

    def close(self) -> None:
        """Waits for the last copy, as long as the store keeps answering."""
        if (copier := self._copier) is None:
            return
        assert copier.stdin is not None
        copier.stdin.close()
        self._heard = max(self._heard, time.monotonic())
        try:
            while copier.poll() is None and time.monotonic() < self._heard + STALL_SECONDS:
                time.sleep(0.05)
        finally:
            copier.kill()
        if copier.wait():
            say(f"warning: {self.uri} is behind. Run the same command again to bring it up to date")


def _copy(folder: SweepFolder, uri: str) -> bool:
    mirror, is_last = None, False
    # Reading returns when the driver closes its end.
    reader = threading.Thread(target=os.read, args=[sys.stdin.fileno(), 1], daemon=True)
    reader.start()
    while True:
        try:
            mirror = mirror or Mirror(uri, lambda size: os.write(1, b"%d\n" % size))
            list(mirror.push(folder))
            print(WHOLE, flush=True)
            is_whole = True
        except UserError as error:
            print(error, flush=True)
            is_whole = False
        if is_last:
            return is_whole
        reader.join(SECONDS_BETWEEN_COPIES)
        is_last = not reader.is_alive()


if __name__ == "__main__":
    sys.exit(not _copy(SweepFolder(sys.argv[1]), sys.argv[2]))
