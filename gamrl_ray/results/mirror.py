"""A copy of a sweep's folder in S3, or wherever else PyArrow's filesystems reach."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from gamrl_ray.errors import UserError, require
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.plan import Plan
from gamrl_ray.storage import from_json, write_atomically

PLAN = "sweep.json"
# In the order of sending, so that a record never gets there before its model.
FOLDERS = ("cache", "models", "records", "checkpoints", "tables")
# These never change once they are written.
LASTING = ("cache", "models")
TRANSFERS_AT_ONCE = 16


class Unreachable(UserError):
    """The store, for now at least."""


class Mirror:
    def __init__(self, uri: str, announce: Callable[[int], object] = int) -> None:
        """`announce` hears each file's size before it is sent."""
        from pyarrow import ArrowInvalid, fs

        self._announce = announce
        self.uri, self._fs = uri, fs
        local = None if "://" in uri else Path(uri).expanduser().absolute().as_uri()
        try:
            with self._talking():
                self._store, root = fs.FileSystem.from_uri(local or uri)
        except ArrowInvalid as error:
            raise UserError(f"{uri} is no place for a mirror: {error}") from None
        self._root = PurePosixPath(root)
        # What the mirror is known to have of each file: its size, and when it was written.
        self._sent: dict[str, tuple[int, int]] | None = None

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = str(error).strip().splitlines()[0]
            raise Unreachable(f"cannot reach {self.uri}: {reason}") from None

    def _sizes(self) -> dict[str, int]:
        everything = self._fs.FileSelector(str(self._root), allow_not_found=True, recursive=True)
        with self._talking():
            found = self._store.get_file_info(everything)
        sizes = {x.path.removeprefix(f"{self._root}/"): x.size for x in found if x.is_file}
        return {name: size for name, size in sizes.items() if _belongs(name)}

    def _read(self, name: str) -> bytes:
        with self._talking(), self._store.open_input_stream(str(self._root / name)) as file:
            return bytes(file.read())

    def _write(self, name: str, content: bytes) -> None:
        """An object store shows a file only once it is whole. Elsewhere a rename sees to that."""
        path, is_atomic = self._root / name, self._store.type_name in ("s3", "gcs", "abfs")
        partial = path if is_atomic else path.with_name(f".{path.name}.partial")
        with self._talking():
            if not is_atomic:
                self._store.create_dir(str(path.parent))
            with self._store.open_output_stream(str(partial)) as file:
                file.write(content)
            if not is_atomic:
                self._store.move(str(partial), str(path))

    def _plan(self, sizes: dict[str, int], folder: SweepFolder) -> Plan | None:
        if PLAN not in sizes:
            return None
        plan = Plan.from_json(from_json(self._read(PLAN), self.uri), self.uri)
        require(
            not folder.plan_path.exists() or _is_same_sweep(folder.read_plan(), plan),
            f"{self.uri} holds another sweep than {folder.path}: choose another --mirror or --out",
        )
        return plan

    def fetch(self, folder: SweepFolder, name: str) -> None:
        write_atomically(folder.path / name, self._read(name))

    def pull(self, folder: SweepFolder, folders: tuple[str, ...] = FOLDERS) -> bool:
        """Fetch what the folder lacks. False if the mirror holds no sweep."""
        sizes = self._sizes()
        if (plan := self._plan(sizes, folder)) is None:
            return False
        if not folder.plan_path.exists() or _is_later(plan, folder.read_plan()):
            self.fetch(folder, PLAN)
        wanted = (x for x in sizes if "/" not in x or x.partition("/")[0] in folders)
        lacking = [name for name in wanted if not (folder.path / name).exists()]
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(lambda name: self.fetch(folder, name), lacking))
        return True

    def push(self, folder: SweepFolder) -> Iterator[str]:
        """Send what is new, yielding each name. Of the rest, only finished checkpoints go."""
        # Listed backwards, so that a listed record's model is listed too.
        groups = [sorted(folder.path.glob(f"{name}/[!.]*")) for name in reversed(FOLDERS)]
        files = [[x for x in (folder.plan_path, folder.config_path) if x.exists()], *groups[::-1]]
        if self._sent is None:
            self._plan(sizes := self._sizes(), folder)
            self._sent = {name: (size, 0) for name, size in sizes.items()}
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            for group in files:
                yield from filter(None, pool.map(lambda path: self._send(folder, path), group))
        for name in [x for x in self._sent if x.startswith("checkpoints/")]:
            if not (folder.path / name).exists():
                with self._talking():
                    self._store.delete_file(str(self._root / name))
                del self._sent[name]

    def _send(self, folder: SweepFolder, path: Path) -> str | None:
        assert self._sent is not None
        name = path.relative_to(folder.path).as_posix()
        try:
            stat, (size, written) = path.stat(), self._sent.get(name, (-1, 0))
            # A record is only replaced by its retry, whose size is another.
            is_lasting = path.parent.name in LASTING or (
                path.parent.name == "records" and not written
            )
            if size == stat.st_size and (is_lasting or written == stat.st_mtime_ns):
                return None
            content = path.read_bytes()
        except (FileNotFoundError, IsADirectoryError):  # as when a run has just finished
            return None
        self._announce(len(content))
        self._write(name, content)
        self._sent[name] = stat.st_size, stat.st_mtime_ns
        return name


def _is_later(plan: Plan, than: Plan) -> bool:
    return plan.name == than.name and plan.revision > than.revision


def _is_same_sweep(own: Plan, mirrored: Plan) -> bool:
    """A head that began during an outage has the same sweep under another name."""
    shared = "task_id", "search", "fix", "sampler", "search_seed", "search_batch", "tuning_seeds"
    return own.name == mirrored.name or (
        all(getattr(own, name) == getattr(mirrored, name) for name in shared)
        and all(own.budgets.get(cell, 0) >= n for cell, n in mirrored.budgets.items())
        and own.eval_seeds >= mirrored.eval_seeds
    )


def _belongs(name: str) -> bool:
    *folders, file = name.split("/")
    if not folders:
        return name in (PLAN, "config.yaml")
    return len(folders) == 1 and folders[0] in FOLDERS and not file.startswith(".")


class MirroredFolder(SweepFolder):
    """A passing local copy of a mirror's plan and records. A model is fetched when it is needed."""

    def __init__(self, uri: str) -> None:
        super().__init__(tempfile.mkdtemp(prefix="gamrl-mirror-"))
        atexit.register(shutil.rmtree, self.path, ignore_errors=True)
        self._mirror = Mirror(uri)
        require(self._mirror.pull(self, ("records",)), f"{uri} holds no sweep")

    def model_path(self, run_id: str) -> Path:
        if not (path := super().model_path(run_id)).exists():
            self._mirror.fetch(self, f"models/{path.name}")
        return path


def folder_at(place: str | Path) -> SweepFolder:
    """For reading."""
    return MirroredFolder(str(place)) if "://" in str(place) else SweepFolder(place)
