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
    # By key, each file's size.
    sizes: dict[str, dict[Path, int]]
    server: Any

    @classmethod
    def of(cls, files: dict[str, list[Path]]) -> "Shipment":
        sizes = {key: {x: x.stat().st_size for x in paths} for key, paths in files.items()}
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        server: Any = ray.remote(_Files).options(num_cpus=0, scheduling_strategy=here)
        return cls(sizes, server.remote([path for each in sizes.values() for path in each]))

    def receive(self) -> None:
        """Once a node, and not at all where it has the files already, as on a shared disk."""
        for key, sizes in self.sizes.items():
            if all(path.is_file() and path.stat().st_size == n for path, n in sizes.items()):
                continue
            folder = shipped_folder(key)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_name(f"{key}.lock")):
                if not all((folder / path.name).exists() for path in sizes):
                    self._fetch(sizes, folder)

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
