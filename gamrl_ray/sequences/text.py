"""Reading a text file's lines."""

import gzip
import re
import unicodedata
import zlib
from pathlib import Path

from gamrl_ray.errors import UserError, require

MAX_BYTES = 200 * 2**20


def read_lines(path: str | Path) -> list[str]:
    """UTF-8, gzipped if the name ends in .gz. Line `n` is at index `n - 1`, without its ending."""
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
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
