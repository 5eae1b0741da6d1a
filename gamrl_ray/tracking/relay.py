"""The process that passes a sweep's records to W&B, so that W&B can never hold the sweep up."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from gamrl_ray import sidecar
from gamrl_ray.errors import UserError, require
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.sidecar import answer
from gamrl_ray.storage import Json, digest
from gamrl_ray.tracking import client, content
from gamrl_ray.tracking.content import RunContents
from gamrl_ray.tracking.inventory import OfflineInventory, OnlineInventory
from gamrl_ray.tracking.privacy import shareable, shareable_plan, shareable_setting, without_paths

LANES = 8
# Seconds before each look at the server, which takes a moment to show what it was sent.
PAUSES = (0, 1, 3)
Curve = list[dict[str, float | None]]


@dataclass(frozen=True)
class Upload:
    """A run that W&B should have, and the way to send it."""

    key: str
    stamp: str
    contents: RunContents
    send: Callable[[], None]


attempt = partial(sidecar.attempt, explain=client.explain)


class Relay:
    def __init__(self, folder: SweepFolder, online: bool, path: str | None) -> None:
        self.folder, self.logger = folder, client.Logger(folder.path, online, path)
        self.inventory = OnlineInventory(self._list) if online else OfflineInventory(folder.path)
        # One run's requests stay in order on one lane, and online several runs upload at once.
        self.lanes = [ThreadPoolExecutor(1) for _ in range(LANES if online else 1)]
        self.open: dict[str, tuple[Any, int]] = {}

    def serve(self) -> None:
        for request in map(json.loads, sys.stdin):
            if request["kind"] == "plan":
                self.plan = shareable_plan(self.folder.read_plan())
                answer(asked=True)
            elif request["kind"] == "finish":
                self.tables = request["tables"] and Path(request["tables"])
                threading.Thread(target=attempt, args=[self._finish, True]).start()
            else:
                self._submit(request["run_id"], partial(self._handle, request), asked=True)

    def _submit(self, key: str, work: Callable[[], None], asked: bool) -> Future[None]:
        return self.lanes[hash(key) % len(self.lanes)].submit(attempt, work, asked)

    def _handle(self, request: Json) -> None:
        if request["kind"] == "points":
            setting = shareable_setting(Setting(**request["setting"]))
            self._log(request["run_id"], setting, request["points"])
        else:
            self._deliver(self._trial(Record.read(self.folder.record_path(request["run_id"]))))

    def _log(self, run_id: str, setting: Setting, curve: Curve) -> Any:
        """Log what is new in a curve that is given from its start, as a retry gives it again."""
        run, logged = self.open.pop(run_id, (None, 0))
        if run is None:
            run = self.logger.start(
                content.description(self.plan, run_id, setting) | self._id(run_id)
            )
        # A resumed run drops the rows whose numbers the server has already.
        for row, point in enumerate(curve[logged:], logged):
            run.log(content.logged(without_paths(point)), step=row, commit=True)
        self.open[run_id] = run, max(logged, len(curve))
        return run

    def _id(self, key: str) -> Json:
        return {"id": self.inventory.id_for(f"{self.plan.name}-{key}")}

    def _trial(self, record: Record) -> Upload:
        record = shareable(record)
        contents = RunContents(content.summary(record), len(record.curve))

        def send() -> None:
            run = self._log(record.run_id, record.setting, record.curve)
            del self.open[record.run_id]
            run.summary.update(contents.summary)
            self.logger.finish(run, failed=record.status == "failed")

        return Upload(record.run_id, digest(record.to_json()), contents, send)

    def _tables(self) -> list[Upload]:
        if not (folder := self.tables):
            return []
        stamp = digest((folder / "report.html").read_text("utf-8"))
        sizes = {f"{folder.name}/{x.name}": x.stat().st_size for x in client.files_in(folder)}

        def send() -> None:
            self.logger.log_files(content.tables_description(self.plan) | self._id(stamp), folder)

        return [Upload(stamp, stamp, RunContents(rows=1, file_sizes=sizes), send)]

    def _has(self, upload: Upload) -> bool:
        return self.inventory.has(f"{self.plan.name}-{upload.key}", upload.stamp, upload.contents)

    def _deliver(self, upload: Upload) -> None:
        if upload.key in self.open or not self._has(upload):
            upload.send()
            self.inventory.note(upload.stamp)

    def _deliver_all(self, uploads: list[Upload]) -> None:
        wait([self._submit(x.key, partial(self._deliver, x), asked=False) for x in uploads])

    def _finish(self) -> None:
        self._deliver_all(self._tables())
        # Each lane reaches this once it has done all that came before.
        wait([lane.submit(lambda: None) for lane in self.lanes])
        if self.logger.online and (lacking := self._lacking()):
            self._deliver_all(lacking)
            lacking = self._lacking()
            require(not lacking, f"the server lacks all or part of {len(lacking)} of them")

    def _lacking(self) -> list[Upload]:
        for pause in PAUSES:
            time.sleep(pause)
            self.inventory.forget()
            trials = map(self._trial, self.folder.records(lambda message: None))
            lacking = [x for x in chain(trials, self._tables()) if not self._has(x)]
            if not lacking:
                break
        return lacking

    def _list(self) -> Iterator[tuple[str, RunContents]]:
        for each in self.logger.runs_on_server(self.plan.name):
            # A long list is no stall.
            answer(asked=False)
            yield each


def main(folder: str, mode: str, path: str) -> None:
    try:
        mode = client.settle_mode(mode, path or None)
        if mode == "disabled":
            return answer(mode=mode)
        relay = Relay(SweepFolder(folder), mode == "online", path or None)
    except Exception as error:
        return answer(error=client.explain(error), refused=isinstance(error, UserError))
    answer(mode=mode, place=relay.logger.place)
    relay.serve()
    # The driver is gone. The next one sends what is left.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
