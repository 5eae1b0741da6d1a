"""A copy of a sweep's folder in S3, or wherever else PyArrow's filesystems reach."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from gamrl_ray.errors import DamagedFileError, UserError, require
from gamrl_ray.results.folder import HASHED_FOLDERS, SweepFolder
from gamrl_ray.results.model_files import ModelFiles
from gamrl_ray.results.ownership import HASHED_NAME, MANIFEST, hashed_files, listed_files
from gamrl_ray.results.plan import Plan
from gamrl_ray.storage import file_name, from_json, write_atomically

PLAN, CONFIG = "sweep.json", "config.yaml"
# In the order of sending, so that a record never gets there before its model.
FOLDERS = (*HASHED_FOLDERS, "tables")
TRANSFERS_AT_ONCE = 16
# Left alone, PyArrow tries Google's store for 15 minutes.
RETRY_SECONDS = 10


class Unreachable(UserError):
    """The store, for now at least."""


class Mirror:
    def __init__(self, uri: str, announce: Callable[[int], object] = int) -> None:
        """`announce` hears each file's size before it is sent."""
        from pyarrow import ArrowInvalid, fs

        self._announce = announce
        self.uri, self._fs = uri, fs
        local = None if "://" in uri else Path(uri).expanduser().absolute().as_uri()
        if uri.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in uri:
            local = f"{uri}{'&' if '?' in uri else '?'}retry_limit_seconds={RETRY_SECONDS}"
        try:
            with self._talking():
                self._store, root = fs.FileSystem.from_uri(local or uri)
        except ArrowInvalid as error:
            raise UserError(f"{uri} is no place for a mirror: {error}") from None
        self._root = PurePosixPath(root)
        # What the mirror is known to have of each file: its size, and when it was written.
        self._sent: dict[str, tuple[int, int]] | None = None
        self._mirrored_plan: Plan | None = None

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
        if PLAN not in sizes:
            taken = [x for x in sizes if x == CONFIG or x.partition("/")[0] in FOLDERS]
            require(
                not taken,
                f"{self.uri} holds no sweep, but has {min(taken, default='')}: move that, or "
                "choose another --mirror",
            )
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
        """Fetch what the folder lacks or has only as a failure. False if there is no sweep."""
        sizes = self._sizes()
        if (plan := self._plan(sizes, folder)) is None:
            return False
        if not folder.plan_path.exists() or _is_later(plan, folder.read_plan()):
            self.fetch(folder, PLAN)
        wanted = (x for x in sizes if "/" not in x or x.partition("/")[0] in folders)
        lacking = [name for name in wanted if not (folder.path / name).exists()]
        lacking += [
            name
            for name, size in sizes.items()
            if name.startswith("records/") and (own := folder.path / name).exists()
            if own.stat().st_size != size and not _is_final(own.read_bytes())
        ]
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(lambda name: self.fetch(folder, name), lacking))
        return True

    def push(self, folder: SweepFolder) -> Iterator[str]:
        """Send what is new, yielding each name. Only finished runs' checkpoints are deleted."""
        # Listed backwards, so that a listed record's model is listed too.
        groups = [hashed_files(folder.path / name) for name in reversed(HASHED_FOLDERS)][::-1]
        if self._sent is None:
            self._mirrored_plan = self._plan(sizes := self._sizes(), folder)
            self._sent = {name: (size, 0) for name, size in sizes.items()}
        if not (self._mirrored_plan and _is_later(self._mirrored_plan, folder.read_plan())):
            tables = [[folder.tables / MANIFEST], listed_files(folder.tables)]
            groups = [[folder.plan_path], [folder.config_path], *groups, *tables]
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            for group in groups:
                yield from filter(None, pool.map(lambda path: self._send(folder, path), group))
        for name in [x for x in self._sent if x.startswith("checkpoints/")]:
            if not (folder.path / name).exists():
                with self._talking(), suppress(FileNotFoundError):
                    self._store.delete_file(str(self._root / name))
                del self._sent[name]

    def _send(self, folder: SweepFolder, path: Path) -> str | None:
        assert self._sent is not None
        name, kind = path.relative_to(folder.path).as_posix(), path.parent.name
        try:
            stat, (size, written) = path.stat(), self._sent.get(name, (-1, 0))
            # A hash names these, so one of the same size is the same. A retry's record is not.
            is_same = kind in ("cache", "private", "models") or (kind == "records" and not written)
            if size == stat.st_size and (is_same or written == stat.st_mtime_ns):
                return None
            content = path.read_bytes()
        except (FileNotFoundError, IsADirectoryError):  # as when a run has just finished
            return None
        is_replacing = size >= 0 and kind in ("private", "models", "records")
        is_kept = is_replacing and self._has_finished(path.stem)
        if not is_kept:
            self._announce(len(content))
            self._write(name, content)
        self._sent[name] = stat.st_size, stat.st_mtime_ns
        return None if is_kept else name

    def _has_finished(self, run_id: str) -> bool:
        """If so, the mirror's files of that run stay, whatever this folder has."""
        name = f"records/{run_id}.json"
        return name in (self._sent or ()) and _is_final(self._read(name))


def _is_final(record: bytes) -> bool:
    """A run that failed, or whose record is damaged, may be run again."""
    try:
        return from_json(record, "a record").get("status", "failed") != "failed"
    except DamagedFileError:
        return False


def _is_later(plan: Plan, than: Plan) -> bool:
    return plan.name == than.name and plan.revision > than.revision


def _is_same_sweep(own: Plan, mirrored: Plan) -> bool:
    """A head that began during an outage has the same sweep under another name."""
    shared = (
        "task_id",
        "grid",
        "search",
        "fix",
        "sampler",
        "search_seed",
        "search_batch",
        "tuning_seeds",
    )
    return own.name == mirrored.name or (
        all(getattr(own, name) == getattr(mirrored, name) for name in shared)
        and all(own.budgets.get(cell, 0) >= n for cell, n in mirrored.budgets.items())
        and own.eval_seeds >= mirrored.eval_seeds
    )


def _belongs(name: str) -> bool:
    *folders, file = name.split("/")
    if not folders:
        return name in (PLAN, CONFIG)
    if folders == ["tables"]:
        return file in (MANIFEST, file_name(file))
    return len(folders) == 1 and folders[0] in FOLDERS and bool(HASHED_NAME.fullmatch(file))


class MirroredFolder(SweepFolder):
    """A passing local copy of a mirror's plan and records. A model is fetched when it is needed."""

    def __init__(self, uri: str) -> None:
        super().__init__(tempfile.mkdtemp(prefix="gamrl-mirror-"))
        atexit.register(shutil.rmtree, self.path, ignore_errors=True)
        self._mirror = Mirror(uri)
        require(self._mirror.pull(self, ("records",)), f"{uri} holds no sweep")

    def model_files(self, run_id: str) -> ModelFiles:
        files = super().model_files(run_id)
        self._mirror.fetch(self, f"models/{files.shared.name}")
        with suppress(Unreachable):  # not every run has one, and a sweep may be shared without
            self._mirror.fetch(self, f"private/{files.private.name}")
        return files


def folder_at(place: str | Path) -> SweepFolder:
    """For reading."""
    return MirroredFolder(str(place)) if "://" in str(place) else SweepFolder(place)
