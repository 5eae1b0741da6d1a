"""A helper process for slow services, which a sweep never waits for until its end.

Requests go to its standard input and answers come from its standard output, as JSON lines. An
answer has `asked`, which is false for a mere sign of life, and may have an `error`, or the
`seconds` that its next step may take.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from gamrl_ray.storage import Json

_answering = threading.Lock()


def answer(**message: object) -> None:
    """In the helper process."""
    with _answering, suppress(BrokenPipeError):  # the driver may have been killed
        print(json.dumps(message), flush=True)


def attempt(
    work: Callable[[], object], asked: bool, explain: Callable[[Exception], str] = str
) -> None:
    """In the helper process: do the work, and answer with how it went."""
    try:
        work()
        answer(asked=asked)
    except Exception as error:
        answer(asked=asked, error=explain(error))


class Sidecar:
    """The driver's end."""

    def __init__(
        self,
        module: str,
        arguments: list[str],
        stall_seconds: float,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """With a request waiting and no good answer for `stall_seconds`, it counts as stalled."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | dict(environment or {}),
            start_new_session=True,  # so that Ctrl-C leaves it time to finish
        )
        self._requests: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._stall_seconds, self._heard = stall_seconds, time.monotonic()
        self._asked = self._answered = 0
        self._last_succeeded = False

    def greeting(self) -> Json:
        """Waits for a first line, where the helper sends one. Call it before `listen`."""
        assert self._process.stdout is not None
        return dict(json.loads(self._process.stdout.readline() or "{}"))

    def listen(self, on_outcome: Callable[[str | None], None]) -> None:
        """`on_outcome` hears of each piece of work: its error, or None if it went well."""
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=[on_outcome], daemon=True).start()

    def ask(self, **request: object) -> None:
        if not self.is_waiting:
            self._heard = max(self._heard, time.monotonic())
        self._asked += 1
        self._requests.put(request)

    @property
    def is_waiting(self) -> bool:
        return self._answered < self._asked

    @property
    def is_stalled(self) -> bool:
        return self.is_waiting and time.monotonic() > self._heard + self._stall_seconds

    def wait(self) -> bool:
        """As long as it keeps answering. True if the last request was answered, and went well."""
        while self.is_waiting and not self.is_stalled:
            time.sleep(0.05)
        return self._last_succeeded and not self.is_waiting

    def close(self) -> None:
        with suppress(ProcessLookupError):
            if sys.platform == "win32":
                self._process.kill()
            else:  # with its children, such as W&B's own service
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                print(json.dumps(self._requests.get()), file=self._process.stdin, flush=True)

    def _read(self, on_outcome: Callable[[str | None], None]) -> None:
        for message in map(json.loads, self._process.stdout or []):
            if "seconds" in message:
                self._heard = max(self._heard, time.monotonic()) + message["seconds"]
                continue
            if "error" not in message:
                self._heard = time.monotonic()
            if message["asked"]:
                self._last_succeeded = "error" not in message
            on_outcome(message.get("error"))
            self._answered += message["asked"]
