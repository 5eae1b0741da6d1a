"""Reading a text file's lines."""

import gzip
import re
import unicodedata
import zlib
from pathlib import Path

from gamrl_ray.errors import UserError, require

MAX_BYTES = 200 * 2**20
COMPRESSED = (".gz", ".bgz")
ARCHIVES = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
BINARY_TABLES = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather")
ESCAPE = re.compile(r"\\([\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(0[0-9a-f]|10)[0-9a-f]{4})")


def suffix_of(path: str | Path) -> str:
    """In lower case, and of the file inside if it is gzipped."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix


def read_lines(path: str | Path) -> list[str]:
    """UTF-8, gzipped if the name says so. Line `n` is at index `n - 1`, without its ending."""
    suffix = suffix_of(path)
    require(suffix not in ARCHIVES, f"{path} is a {suffix} archive: unpack it, or gzip the file")
    require(suffix not in BINARY_TABLES, f"{path} is a {suffix} table: export it as CSV")
    opener = gzip.open if Path(path).suffix.lower() in COMPRESSED else open
    try:
        with opener(Path(path).expanduser(), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    require(len(content) <= MAX_BYTES, f"{path} is past the limit of {MAX_BYTES >> 20} MiB of text")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    require("\0" not in text, f"{path} holds NUL bytes; save the file as UTF-8 text")
    del content
    lines = re.split(r"\r\n?|\n", composed(text))
    return lines if lines[-1] else lines[:-1]


def composed(text: str) -> str:
    """An accented letter is one token, however the user's system encodes it."""
    return unicodedata.normalize("NFC", text)


def one_line(text: str) -> str:
    """With Python's escapes for a backslash and for whatever does not print."""
    return "".join(x if x.isprintable() and x != "\\" else repr(x)[1:-1] for x in text)


def from_one_line(line: str) -> str:
    return ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), line)
