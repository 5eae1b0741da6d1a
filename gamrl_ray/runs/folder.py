"""A single run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from gamrl_ray.errors import require
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.model_files import ModelFiles
from gamrl_ray.results.ownership import LOCK, locked, refuse_foreign
from gamrl_ray.results.records import Record, Setting
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.storage import Bundle, is_ours, read_json, write_json
from gamrl_ray.tasks.base import Task
from gamrl_ray.user_code.importing import remember_folder

# transformers would load our model.safetensors in place of these.
PRETRAINED_WEIGHTS = ("model.safetensors.index.json", "pytorch_model*")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.result_path = self.path / "result.json"
        self.model = ModelFiles(self.path / "model.safetensors", self.path / "private.safetensors")

    @contextmanager
    def claimed(self, experiment: Experiment, setting: Setting) -> Iterator[None]:
        """Finds out before training, not after, that the result cannot be kept."""
        existing = next(x for x in (self.path, *self.path.absolute().parents) if x.exists())
        require(existing.is_dir(), f"--out {self.path}: {existing} is a file, not a folder")
        self._check_is_free(experiment, setting)
        with locked(self.path, "training"):
            self._check_is_free(experiment, setting)  # another run may have ended meanwhile
            if not self.result_path.exists():
                remember_folder(self.path)
            try:
                yield
            finally:
                # Bad input leaves no empty folder behind.
                if existing != self.path and [*self.path.iterdir()] == [self.path / LOCK]:
                    with suppress(OSError):
                        (self.path / LOCK).unlink()
                        self.path.rmdir()

    def _check_is_free(self, experiment: Experiment, setting: Setting) -> None:
        is_sweep = SweepFolder(self.path).plan_path.exists()
        require(not is_sweep, f"{self.path} holds a sweep: choose another --out")
        files = self.result_path, self.model.shared, self.model.private
        refuse_foreign(path for path in files if not is_ours(path))
        refuse_foreign(path for pattern in PRETRAINED_WEIGHTS for path in self.path.glob(pattern))
        if self.result_path.exists():
            stored = read_json(self.result_path)
            refuse_foreign([] if "run_id" in stored else [self.result_path])
            record = Record.from_json(stored, self.result_path)
            # A run may be repeated with edited code, as when one works on a loss.
            is_same = replace(setting, code=record.setting.code) == record.setting
            is_same &= stored.get("task") == experiment.task.name
            require(
                (is_same and not experiment.changes_from(stored["options"]))
                or record.status != "ok",
                f"{self.path} holds a run with other settings: choose another --out",
            )

    def write(self, task: Task, record: Record, model: Bundle | None) -> None:
        if model is not None:
            self.model.write(model, record)
        about = {"task": task.name, "options": task.identity()}
        write_json(self.result_path, record.to_result() | about)
