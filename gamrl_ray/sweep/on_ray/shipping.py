"""Getting a task's large files, such as a pretrained model, from the head to workers."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gamrl_ray import progress
from gamrl_ray.storage import shipped_folder

CHUNK_BYTES = 64 * 2**20


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


class _Files:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def read(self, path: Path, offset: int) -> bytes:
        assert path in self.paths
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)


@dataclass(frozen=True)
class Shipment:
    # By key, each file's size and time of writing.
    stamps: dict[str, dict[Path, tuple[int, int]]]
    server: Any

    @classmethod
    def of(cls, files: dict[str, list[Path]]) -> "Shipment":
        stamps = {key: {x: _stamp(x) for x in paths} for key, paths in files.items()}
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        server: Any = ray.remote(_Files).options(num_cpus=0, scheduling_strategy=here)
        return cls(stamps, server.remote([path for each in stamps.values() for path in each]))

    def receive(self) -> None:
        """Once a node, and not at all where it has the files already, as on a shared disk."""
        for key, stamps in self.stamps.items():
            # Two fine-tunes of one model have the same sizes, hence the times.
            if all(x.is_file() and (key in x.parts or _stamp(x) == y) for x, y in stamps.items()):
                continue
            folder = shipped_folder(key)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_name(f"{key}.lock")):
                if not all((folder / path.name).exists() for path in stamps):
                    self._fetch({path: size for path, (size, _) in stamps.items()}, folder)

    def _fetch(self, sizes: dict[Path, int], folder: Path) -> None:
        partial = folder.with_name(f"{folder.name}.partial")
        partial.mkdir(exist_ok=True)
        for path, size in sizes.items():
            with (partial / path.name).open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(ray.get(self.server.read.remote(path, offset)))
                    progress.note(f"fetching {path.name} from the head: {file.tell() / size:.0%}")
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
