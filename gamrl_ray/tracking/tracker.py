"""The driver's end of the relay. No method but `finish` waits for W&B."""

import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from gamrl_ray.console import say
from gamrl_ray.errors import UserError
from gamrl_ray.report.search_tables import Importances
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.ownership import listed_files
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.storage import Json
from gamrl_ray.tracking.content import split_path
from gamrl_ray.tracking.privacy import shareable, shareable_plan

# With requests waiting and no answer for this long, W&B counts as stalled.
STALL_SECONDS = 20.0


class Tracker:
    def __init__(self, folder: SweepFolder, mode: str, path: str | None) -> None:
        split_path(path)
        if mode == "auto":
            mode = "online" if path else os.environ.get("WANDB_MODE") or "auto"
        self.folder, self.path, self.online, self.troubled = folder, path, False, False
        self._requests: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._curves: dict[str, list[dict[str, float | None]]] = defaultdict(list)
        self._asked = self._answered = 0
        self._heard = time.monotonic()
        self._last_succeeded = False
        self._relay: subprocess.Popen[str] | None = None
        if mode != "disabled":
            self._launch(mode)

    def _launch(self, mode: str) -> None:
        arguments = [str(self.folder.path.absolute()), mode, self.path or ""]
        self._relay = relay = subprocess.Popen(
            [sys.executable, "-P", "-m", "gamrl_ray.tracking.relay", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"},
            start_new_session=True,
        )
        assert relay.stdout is not None
        greeting = json.loads(relay.stdout.readline() or "{}")
        if greeting.get("mode", "disabled") == "disabled":
            self.close()
            if greeting.get("refused"):
                raise UserError(greeting["error"])
            if "mode" not in greeting:
                self._complain(greeting.get("error", "its client did not start"))
            return
        self.online = greeting["mode"] == "online"
        self._place = greeting["place"]
        for work in (self._write, self._read):
            threading.Thread(target=work, args=[relay], daemon=True).start()

    def start(self) -> None:
        """Call once the plan is stored. Sends every record that W&B does not have yet."""
        self._task_id = self.folder.read_plan().task_id
        if self.online:
            say(f"Uploading settings, metrics and tables to the W&B project {self._place}")
        self._ask(kind="plan")
        for record in self.folder.records(lambda message: None):
            self.record(record)

    def points(self, setting: Setting, points: list[dict[str, float | None]]) -> None:
        if self.online and not self.troubled:
            run_id = setting.run_id(self._task_id)
            known = {point["step"] for point in self._curves[run_id]}
            curve = self._curves[run_id] + [each for each in points if each["step"] not in known]
            self._curves[run_id] = curve
            self._ask(kind="points", run_id=run_id, setting=asdict(setting), points=curve)

    def record(self, record: Record) -> None:
        self._curves.pop(record.run_id, None)
        self._ask(kind="record", run_id=record.run_id)

    def finish(self, importances: Callable[[Ranking], Importances] = lambda _: {}) -> bool:
        """Send the tables, and wait as long as W&B keeps answering. True if it has everything.

        Online, the relay asks the server what it has, and sends the rest once more.
        """
        if self._relay is not None:
            self._ask(kind="finish", tables=self._shareable_tables(importances))
        while self._answered < self._asked and not self._is_stalled():
            time.sleep(0.05)
        if self._answered < self._asked:
            self._complain()
            return False
        return self._last_succeeded

    def _shareable_tables(self, importances: Callable[[Ranking], Importances]) -> str | None:
        """The sweep's own tables if they show nothing private, and otherwise a copy without it."""
        from gamrl_ray.report.publish import write_report

        folder = self.folder.tables.absolute()
        if not (folder / "report.html").exists():
            return None
        own = self.folder.ranking(lambda message: None)
        shared = Ranking(shareable_plan(own.plan), map(shareable, own.runs()))
        if _texts_in(shared) != _texts_in(own) or not listed_files(folder):
            folder = folder.parent / "wandb" / "tables"
            write_report(shared, folder, importances(shared))
        return str(folder)

    def close(self) -> None:
        if self._relay is not None:
            with suppress(ProcessLookupError):
                if sys.platform == "win32":
                    self._relay.kill()
                else:  # with W&B's own service, which is its child
                    os.killpg(self._relay.pid, signal.SIGKILL)
            self._relay.wait()
            self._relay = None

    def _is_stalled(self) -> bool:
        waiting = self._answered < self._asked
        return waiting and time.monotonic() > self._heard + STALL_SECONDS

    def _ask(self, **request: object) -> None:
        if self._relay is None:
            return
        if self._is_stalled():
            self._complain()
        if self._answered == self._asked:
            self._heard = time.monotonic()
        self._asked += 1
        self._requests.put(request)

    def _write(self, relay: subprocess.Popen[str]) -> None:
        with suppress(OSError):
            while True:
                print(json.dumps(self._requests.get()), file=relay.stdin, flush=True)

    def _read(self, relay: subprocess.Popen[str]) -> None:
        for answer in map(json.loads, relay.stdout or []):
            self._last_succeeded = "error" not in answer
            if self._last_succeeded:
                self._heard = time.monotonic()
            else:
                self._complain(answer["error"])
            self._answered += answer["asked"]

    def _complain(self, reason: str = "no answer") -> None:
        if not self.troubled:
            self.troubled = True
            command = ["gamrl", "upload", str(self.folder.path), *filter(None, [self.path])]
            say(f"W&B is not taking runs ({reason}). Send them later with: {shlex.join(command)}")


def _texts_in(ranking: Ranking) -> object:
    runs = [(x.setting, x.exhibits, x.warnings, x.error, list(x.metrics)) for x in ranking.runs()]
    return ranking.plan, runs
