"""The driver's end of the relay. No method but `finish` waits for W&B."""

import os
import shlex
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict

from gamrl_ray.console import say
from gamrl_ray.errors import UserError
from gamrl_ray.report.search_tables import Importances
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.ownership import listed_files
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.sidecar import Sidecar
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
        self._curves: dict[str, list[dict[str, float | None]]] = defaultdict(list)
        self._relay: Sidecar | None = None
        if mode != "disabled":
            self._launch(mode)

    def _launch(self, mode: str) -> None:
        arguments = [str(self.folder.path.absolute()), mode, self.path or ""]
        quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
        self._relay = Sidecar("gamrl_ray.tracking.relay", arguments, STALL_SECONDS, quiet)
        greeting = self._relay.greeting()
        if greeting.get("mode", "disabled") == "disabled":
            self.close()
            if greeting.get("refused"):
                raise UserError(greeting["error"])
            if "mode" not in greeting:
                self._complain(greeting.get("error", "its client did not start"))
            return
        self.online, self._place = greeting["mode"] == "online", greeting["place"]
        self._relay.listen(self._complain)

    def start(self) -> None:
        """Call once the plan is stored. Sends every record that W&B does not have yet."""
        self._plan = self.folder.read_plan()
        if self.online:
            say(f"Uploading settings, metrics and tables to the W&B project {self._place}")
        self._ask(kind="plan")
        for record in self.folder.records(lambda message: None):
            self.record(record)

    def points(self, setting: Setting, points: list[dict[str, float | None]]) -> None:
        if self.online and not self.troubled:
            run_id = self._plan.run_id(setting)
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
        if self._relay is None:
            return False
        self._ask(kind="finish", tables=self._shareable_tables(importances))
        has_everything = self._relay.wait()
        if self._relay.is_waiting:
            self._complain("no answer")
        return has_everything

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
            self._relay.close()
            self._relay = None

    def _ask(self, **request: object) -> None:
        if self._relay is not None:
            if self._relay.is_stalled:
                self._complain("no answer")
            self._relay.ask(**request)

    def _complain(self, reason: str | None) -> None:
        if reason and not self.troubled:
            self.troubled = True
            command = ["gamrl", "upload", str(self.folder.path), *filter(None, [self.path])]
            say(f"W&B is not taking runs ({reason}). Send them later with: {shlex.join(command)}")


def _texts_in(ranking: Ranking) -> object:
    runs = [(x.setting, x.exhibits, x.warnings, x.error, list(x.metrics)) for x in ranking.runs()]
    return ranking.plan, runs
