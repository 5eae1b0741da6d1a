"""Keeping a sweep's mirror up to date, from a helper process that copies every few seconds."""

import functools
import sys
import threading

from gamrl_ray.console import say
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.mirror import Mirror, Unreachable
from gamrl_ray.sidecar import Sidecar, answer, attempt

SECONDS_BETWEEN_COPIES, STALL_SECONDS = 3.0, 30.0
SLOWEST_BYTES_A_SECOND = 250_000


class Mirroring:
    def __init__(self, folder: SweepFolder, uri: str | None) -> None:
        self.folder, self.uri = folder, uri
        self._copier: Sidecar | None = None
        self._is_behind = False

    def pull(self) -> None:
        try:
            if self.uri and Mirror(self.uri).pull(self.folder):
                say(f"Carrying on from {self.uri}")
        except Unreachable as error:
            say(f"warning: {error}; the sweep goes on from {self.folder.path} alone")

    def start(self) -> None:
        """Call once the plan is stored."""
        if self.uri:
            arguments = [str(self.folder.path.absolute()), self.uri]
            self._copier = Sidecar(__name__, arguments, STALL_SECONDS)
            self._copier.listen(self._note)

    def _note(self, error: str | None) -> None:
        if error and not self._is_behind:
            say(f"warning: {error}; the sweep goes on, and the mirror is behind")
        elif self._is_behind and not error:
            say(f"{self.uri} has caught up")
        self._is_behind = bool(error)

    def close(self) -> None:
        """Waits for a last copy, as long as the store keeps answering."""
        if self._copier is None:
            return
        try:
            self._copier.ask(kind="finish")
            if not self._copier.wait():
                say(f"warning: {self.uri} is behind. The same command will bring it up to date")
        finally:
            self._copier.close()


def _serve(folder: SweepFolder, uri: str) -> None:
    """Copies until the driver asks it to finish or is gone, and then once more."""
    # A large file is slow without being stalled.
    connect = functools.cache(
        lambda: Mirror(uri, lambda size: answer(seconds=size / SLOWEST_BYTES_A_SECOND))
    )
    request = threading.Thread(target=sys.stdin.readline, daemon=True)
    request.start()
    while request.is_alive():
        attempt(lambda: list(connect().push(folder)), asked=False)
        request.join(SECONDS_BETWEEN_COPIES)
    attempt(lambda: list(connect().push(folder)), asked=True)


if __name__ == "__main__":
    _serve(SweepFolder(sys.argv[1]), sys.argv[2])
