"""Stored files: versioned, written atomically, and read without unpickling."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import safetensors
import safetensors.numpy

from gamrl_ray.errors import DamagedFileError, UserError
from gamrl_ray.migrations import migrate

FORMAT = 3
# The key under which a bundle's file has the digest of all its other content.
DIGEST = "bundle_digest"
_OPENING = re.compile(rb'\{\s*"format": \d|.{8}\{"__metadata__":\{"info":"\{\\"format\\": \d', re.S)

Json = dict[str, Any]
Stored = TypeVar("Stored")
_ADAPTERS: dict[type, Any] = {}


def digest(value: object) -> str:
    """A short, stable hash of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def shipped_folder(key: str) -> Path:
    """Where a worker keeps the files that it got from the head, such as a pretrained model."""
    return Path.home() / ".cache/gamrl-ray" / key


def file_name(name: str) -> str:
    """For a name from a stored file, which must not lead out of its folder."""
    return re.sub(r"[/\\:\0]|^\.|^$", "_", name)


def is_ours(path: Path) -> bool:
    """Whether it begins as a JSON file or a bundle of ours does, though it may be cut short."""
    with suppress(OSError), path.open("rb") as file:
        return bool(_OPENING.match(file.read(64)))
    return False


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the whole new file or whatever was there before."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; stored files are intact") from None


def to_json(content: Json, allow_nan: bool = False) -> str:
    return json.dumps({"format": FORMAT, **content}, allow_nan=allow_nan)


def from_json(
    text: str | bytes, source: object, arrays: dict[str, np.ndarray] | None = None
) -> Json:
    """In today's format. A bundle's `arrays` are converted too, in place."""
    try:
        content: Json = json.loads(text)
        version = int(content.pop("format"))
        migrate(content, version, {} if arrays is None else arrays)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedFileError(f"{source} is damaged or cut short") from None
    if version > FORMAT:
        raise UserError(
            f"{source} has format {version}, and this gamrl-ray reads up to format {FORMAT}: "
            "upgrade gamrl-ray"
        )
    return content


def validated(kind: type[Stored], content: object, source: object) -> Stored:
    """JSON data as a dataclass or typed dictionary."""
    import pydantic  # here, so that training needs PyTorch alone

    if kind not in _ADAPTERS:
        _ADAPTERS[kind] = pydantic.TypeAdapter(kind)
    try:
        return cast(Stored, _ADAPTERS[kind].validate_python(content))
    except pydantic.ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise DamagedFileError(f"{source} is damaged: {place} is missing or wrong") from None


def write_json(path: Path, content: Json) -> None:
    write_atomically(path, to_json(content).encode() + b"\n")


def read_json(path: Path) -> Json:
    return from_json(path.read_bytes(), path)


@dataclass
class Bundle:
    """Arrays with a JSON description, stored as one safetensors file."""

    info: Json = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, group: str, arrays: dict[str, np.ndarray]) -> None:
        self.arrays |= {f"{group}/{name}": array.copy() for name, array in arrays.items()}

    def group(self, group: str) -> dict[str, np.ndarray]:
        prefix = f"{group}/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def without(self, *groups: str) -> "Bundle":
        arrays = {k: v for k, v in self.arrays.items() if k.partition("/")[0] not in groups}
        return Bundle(dict(self.info), arrays)

    def digest(self) -> str:
        total = hashlib.sha256(json.dumps(self.info).encode())
        for name, array in sorted(self.arrays.items()):
            total.update(f"{name} {array.dtype} {array.size}".encode())
            total.update(array.tobytes())
        return total.hexdigest()

    def write(self, path: Path) -> None:
        info = to_json(self.info | {DIGEST: self.digest()}, allow_nan=True)
        write_atomically(path, safetensors.numpy.save(self.arrays, {"info": info}))

    @classmethod
    def read(cls, path: Path) -> "Bundle":
        try:
            with safetensors.safe_open(path, "numpy") as file:
                arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
                bundle = cls(
                    from_json((file.metadata() or {}).get("info", ""), path, arrays), arrays
                )
        except safetensors.SafetensorError:
            raise DamagedFileError(f"{path} is damaged or cut short") from None
        if (stored := bundle.info.pop(DIGEST, None)) and stored != bundle.digest():
            raise DamagedFileError(f"{path} is damaged: its content does not match its digest")
        return bundle
