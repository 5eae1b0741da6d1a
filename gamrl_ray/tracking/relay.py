"""The process that passes a sweep's records to W&B, so that W&B can never hold the sweep up.

It reads requests as JSON lines on standard input, and answers each on standard output.
"""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.folder import SweepFolder
from gamrl_ray.records import Record, Setting
from gamrl_ray.storage import Json, digest
from gamrl_ray.tracking import client, content

LANES = 8
_answering = threading.Lock()


def answer(**message: object) -> None:
    with _answering:
        print(json.dumps(message), flush=True)


class Relay:
    def __init__(self, folder: SweepFolder, logger: client.Logger, online: bool) -> None:
        self.folder, self.logger = folder, logger
        # One run's requests stay in order on one lane, and online several runs upload at once.
        self.lanes = [ThreadPoolExecutor(1) for _ in range(LANES if online else 1)]
        self.open: dict[str, tuple[Any, int]] = {}
        self.ledger = folder.path / "wandb" / f"sent-{digest(logger.destination)}.txt"
        self.sent = set(self.ledger.read_text().split()) if self.ledger.exists() else set()

    def serve(self) -> None:
        for line in sys.stdin:
            request = json.loads(line)
            if request["kind"] == "plan":
                self.plan = self.folder.read_plan()
            lane = self.lanes[hash(request.get("run_id")) % len(self.lanes)]
            lane.submit(self._handle, request)

    def _handle(self, request: Json) -> None:
        try:
            if request["kind"] == "points":
                self._log(Setting(**request["setting"]), request["points"])
            elif request["kind"] == "record":
                self._send(Record.read(self.folder.record_path(request["run_id"])))
            elif request["kind"] == "tables":
                self._send_tables()
            answer(error=None)
        except Exception as error:
            self.open.pop(request.get("run_id", ""), None)
            answer(error=type(error).__name__)

    def _log(self, setting: Setting, curve: list[dict[str, float | None]]) -> Any:
        """Log what is new in a curve that is given from its start, as a retry gives it again."""
        run_id = setting.run_id(self.plan.task_id)
        run, logged = self.open.get(run_id) or (None, 0)
        if run is None:
            run = self.logger.start(content.description(self.plan, setting))
            logged = run.step
        for point in curve[logged:]:
            run.log({name: value for name, value in point.items() if value is not None})
        self.open[run_id] = run, max(logged, len(curve))
        return run

    def _send(self, record: Record) -> None:
        stamp = digest(record.to_json())
        if stamp not in self.sent:
            run = self._log(record.setting, record.curve)
            del self.open[record.run_id]
            run.summary.update(content.summary(record))
            run.finish(exit_code=int(record.status == "failed"))
            self._note(stamp)

    def _send_tables(self) -> None:
        page = self.folder.tables / "report.html"
        if page.exists() and (stamp := digest(page.read_text("utf-8"))) not in self.sent:
            name = self.plan.name
            description = {"id": f"{name}-{stamp}", "name": f"{name} tables", "group": name}
            description |= {"job_type": "tables"}
            config = content.sweep_config(self.plan)
            self.logger.log_files(description | {"config": config}, self.folder.tables)
            self._note(stamp)

    def _note(self, stamp: str) -> None:
        self.sent.add(stamp)
        with self.ledger.open("a") as ledger:
            ledger.write(stamp + "\n")


def main(folder: str, mode: str, path: str) -> None:
    try:
        online = mode != "offline" and client.is_logged_in()
        require(online or mode != "online", client.NOT_LOGGED_IN)
    except UserError as error:
        answer(refusal=str(error))
        return
    relay = Relay(SweepFolder(folder), client.Logger(Path(folder), online, path or None), online)
    answer(online=online)
    relay.serve()
    # The driver is gone. The ledger knows what is left, and the next driver sends it.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
