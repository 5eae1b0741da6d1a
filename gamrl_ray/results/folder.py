"""A sweep's folder. Only the driver writes to it, so a cluster needs no shared disk."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from gamrl_ray.errors import DamagedFileError, require
from gamrl_ray.results.model_files import ModelFiles
from gamrl_ray.results.ownership import hashed_files, locked, refuse_foreign
from gamrl_ray.results.plan import Plan
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.results.records import RESULTS_VERSION, Record
from gamrl_ray.storage import file_name, read_json, write_json

Say = Callable[[str], None]
# Their files are named by hashes. In the order in which a run's files are written.
HASHED_FOLDERS = ("cache", "private", "models", "records", "checkpoints")


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.plan_path = self.path / "sweep.json"
        self.config_path = self.path / "config.yaml"
        self.optuna_path = self.path / "optuna.db"
        self.tables = self.path / "tables"

    def record_path(self, run_id: str) -> Path:
        return self.path / "records" / file_name(f"{run_id}.json")

    def model_files(self, run_id: str) -> ModelFiles:
        name = file_name(f"{run_id}.safetensors")
        return ModelFiles(self.path / "models" / name, self.path / "private" / name)

    def cache_path(self, key: str) -> Path:
        """By version, so that a corrected run never builds on an uncorrected prior or λ."""
        return self.path / "cache" / f"{key}-{RESULTS_VERSION}.safetensors"

    def checkpoint_path(self, key: str) -> Path:
        return self.path / "checkpoints" / f"{key}-{RESULTS_VERSION}.safetensors"

    def read_plan(self) -> Plan:
        require(self.plan_path.is_file(), f"{self.path} holds no sweep")
        return Plan.from_json(
            read_json(self.plan_path), self.plan_path, self.records(lambda _: None)
        )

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

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path, "sweep")

    def check_is_free(self) -> None:
        """Unless it holds a sweep, whatever has the name of a sweep's file is someone else's."""
        if not self.plan_path.exists():
            files = self.config_path, self.optuna_path, self.tables
            refuse_foreign([*files, *(self.path / name for name in HASHED_FOLDERS)])

    def remove_checkpoints(self) -> None:
        for path in hashed_files(folder := self.path / "checkpoints"):
            path.unlink()
        with suppress(OSError):  # it is not there, or holds something else
            folder.rmdir()
