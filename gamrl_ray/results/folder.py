"""A sweep's folder. Only the driver writes to it, so a cluster needs no shared disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from gamrl_ray.errors import DamagedFileError, UserError, require
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import RESULTS_VERSION, Record
from gamrl_ray.storage import read_json, write_json

Say = Callable[[str], None]


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.plan_path = self.path / "sweep.json"
        self.config_path = self.path / "config.yaml"
        self.optuna_path = self.path / "optuna.db"
        self.tables = self.path / "tables"

    def record_path(self, run_id: str) -> Path:
        return self.path / "records" / f"{run_id}.json"

    def model_path(self, run_id: str) -> Path:
        return self.path / "models" / f"{run_id}.safetensors"

    def cache_path(self, key: str) -> Path:
        """By version, so that a corrected run never builds on an uncorrected prior or λ."""
        return self.path / "cache" / f"{key}-{RESULTS_VERSION}.safetensors"

    def checkpoint_path(self, key: str) -> Path:
        return self.path / "checkpoints" / f"{key}-{RESULTS_VERSION}.safetensors"

    def read_plan(self) -> Plan:
        require(self.plan_path.is_file(), f"{self.path} holds no sweep")
        return Plan.from_json(read_json(self.plan_path), self.plan_path)

    def write_plan(self, plan: Plan) -> None:
        write_json(self.plan_path, plan.to_json())

    def records(self, say: Say) -> Iterator[Record]:
        for path in sorted(self.path.glob("records/[!.]*.json")):
            try:
                yield Record.read(path)
            except DamagedFileError as error:
                say(f"{error}; it counts as not run, and the sweep runs it again")

    def ranking(self, say: Say) -> Ranking:
        return Ranking(self.read_plan(), self.records(say))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process ends, however it ends."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"another sweep is running in {self.path}") from None
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()
