"""Which files are ours. No command overwrites, deletes or uploads any other."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import filelock

from gamrl_ray.errors import UserError, require
from gamrl_ray.migrations import holds_unlisted_tables
from gamrl_ray.storage import file_name, read_json, validated, write_atomically, write_json

LOCK, MANIFEST = ".lock", ".manifest.json"
# Records, models, cached priors and checkpoints are named by a hash that we made.
HASHED_NAME = re.compile(r"[0-9a-f]{16}(-\d+)?\.(json|safetensors)")


def hashed_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if HASHED_NAME.fullmatch(path.name))


def refuse_foreign(paths: Iterable[Path], flag: str = "--out") -> None:
    """For places that we are about to take. An empty folder is nobody's."""
    for path in paths:
        is_free = not any(path.iterdir()) if path.is_dir() else not path.exists()
        require(is_free, f"gamrl did not write {path}: move it, or choose another {flag}")


@contextmanager
def locked(folder: Path, user: str) -> Iterator[None]:
    """The system lets go of the lock when its process ends, however it ends."""
    path = folder / LOCK
    refuse_foreign([path] if path.is_file() and path.stat().st_size else [])
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another {user} is running in {folder}") from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def _manifest(folder: Path) -> dict[str, list[str]]:
    path = folder / MANIFEST
    return validated(dict[str, list[str]], read_json(path), path) if path.exists() else {}


def listed_files(folder: Path) -> list[Path]:
    """Those in the folder that its manifest lists."""
    names = {name for group in _manifest(folder).values() for name in group}
    return sorted(path for path in folder.glob("*") if path.name in names and path.is_file())


def replace_files(
    folder: Path, group: str, files: Mapping[str, bytes], optional: Collection[str] = ()
) -> None:
    """Write one command's files, and delete those that it wrote before and no longer has.

    `optional` has the other names that the command may have written, for want of a manifest.
    """
    files = {file_name(name): content for name, content in files.items()}
    manifest = _manifest(folder)
    if group not in manifest and holds_unlisted_tables(folder, listed_files(folder)):
        manifest[group] = [*files, *optional]
    before = manifest.get(group, [])
    refuse_foreign(folder / name for name in files if name not in before)
    # Listed first, so that an interruption leaves none of ours unlisted.
    write_json(folder / MANIFEST, manifest | {group: sorted({*before, *files})})
    for name, content in files.items():
        write_atomically(folder / name, content)
    for path in listed_files(folder):
        if path.name in before and path.name not in files:
            path.unlink()
    write_json(folder / MANIFEST, manifest | {group: sorted(files)})
