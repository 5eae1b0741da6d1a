"""The one reader of users' files of texts, in any of the formats or as a folder of splits."""

import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import argument, option
from gamrl_ray.sequences import bio
from gamrl_ray.sequences.json_files import json_records, text_at
from gamrl_ray.sequences.tables import FIRST_LINES, Header, Table, delimiter_of
from gamrl_ray.sequences.text import from_one_line, read_lines, suffix_of
from gamrl_ray.storage import Json

Format = Literal["auto", "lines", "table", "fasta", "a3m", "fastq", "smiles", "jsonl"]

SUFFIXES: dict[Format, tuple[str, ...]] = {
    "table": (".csv", ".tsv", ".tab"),
    "fasta": (".fa", ".fasta", ".fna", ".faa", ".fas"),
    "a3m": (".a3m", ".a2m"),
    "fastq": (".fq", ".fastq"),
    "smiles": (".smi", ".smiles", ".ism", ".cxsmiles"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
}
FOLDER_FILES = ("train.txt", "valid.txt", "test.txt")
# An object or an array of objects or strings. A SMILES such as [Na+] is neither.
OPENS_JSON = re.compile(r'\s*(\{"[^"]*"\s*:|\[\s*["{])')


def header_option() -> Any:
    return option("auto", "whether a table's first row is a header, for a column given by number")


@dataclass(frozen=True)
class Source:
    file: Path = argument("lines, a table, FASTA, FASTQ, SMILES or JSON; or a folder of splits")
    column: str | None = option(None, "a column's name or number, or a key such as prompt.text")
    format: Format = option("auto", "the file's format; by default its suffix tells")
    _: KW_ONLY
    header: Header = header_option()


@dataclass(frozen=True)
class Reading:
    format: str
    texts: list[str]
    # A folder's own training, validation and test splits.
    parts: list[list[str]] | None = None


def read_texts(source: Source, keep_blank: bool = False) -> Reading:
    """Texts may have several lines. With `keep_blank`, a blank line is the empty text."""
    path = Path(source.file).expanduser()
    lines = read_lines(path)
    require(any(map(str.strip, lines)), f"{path} is empty")
    kind = format_of(source, lines)
    require(
        kind in ("table", "jsonl") or source.column is None,
        f"--column does not go with {path}, whose format is {kind}",
    )
    if kind == "table":
        texts = [text for _, text, _ in Table(path, lines, source.header).rows(source.column)]
    elif kind == "jsonl":
        texts = [text_at(each, source.column, where) for each, where in json_records(lines, path)]
    elif kind == "fasta":
        texts = bio.read_fasta(lines, path, may_be_a3m=source.format == "auto")
    elif kind in ("a3m", "fastq"):
        texts = (bio.read_a3m if kind == "a3m" else bio.read_fastq)(lines, path)
    elif kind == "smiles":
        texts = bio.read_smiles(lines)
    else:
        texts = [line.strip() for line in lines if keep_blank or line.strip()]
    if not keep_blank and (empty := [n for n, x in enumerate(texts, 1) if not x.strip()]):
        raise UserError(f"{path}, record {empty[0]} is empty")
    require(texts, f"{path} has no sequences")
    return Reading(kind, texts)


def read_sequences(source: Source, keep_blank: bool = False) -> Reading:
    """Texts of one line each, without outer spaces."""
    path = Path(source.file).expanduser()
    if path.is_dir():
        options = source.column, source.format
        files = (Source(path / name, *options, header=source.header) for name in FOLDER_FILES)
        parts = [read_sequences(each).texts for each in files]
        sizes = ", ".join(
            f"{len(x)} in {name}" for name, x in zip(FOLDER_FILES, parts, strict=True)
        )
        return Reading(f"folder ({sizes})", [text for part in parts for text in part], parts)
    reading = read_texts(source, keep_blank)
    texts = [text.strip() for text in reading.texts]
    if broken := [n for n, text in enumerate(texts, 1) if "\n" in text]:
        raise UserError(f"{path}, record {broken[0]} holds a line break")
    return Reading(reading.format, texts)


def read_generations(source: Source) -> list[tuple[str | list[int], Json | None]]:
    """As `gamrl sample` prints a language model's: outer spaces count, and `tokens` beat `text`.

    Each comes with its JSON object, if it has one.
    """
    path, lines = Path(source.file), read_lines(source.file)
    kind = stated_format(source) or ("jsonl" if _opens_json(lines) else "lines")
    if source.column is None and kind == "jsonl":
        return [
            (
                each["tokens"]
                if isinstance(each.get("tokens"), list)
                else text_at(each, None, where),
                each,
            )
            for each, where in json_records(lines, path)
        ]
    if source.column is None and kind == "lines":
        return [(from_one_line(line), None) for line in lines]
    return [(text, None) for text in read_texts(source, keep_blank=True).texts]


def stated_format(source: Source) -> Format | None:
    """What --format or else the suffix says."""
    if source.format != "auto":
        return source.format
    return next((k for k, suffixes in SUFFIXES.items() if suffix_of(source.file) in suffixes), None)


def _opens_json(lines: list[str]) -> bool:
    return bool(OPENS_JSON.match("".join(lines[:FIRST_LINES])))


def format_of(source: Source, lines: list[str]) -> str:
    """Where the suffix says nothing, the file is lines unless it clearly is something else."""
    if stated := stated_format(source):
        return stated
    if _opens_json(lines):
        return "jsonl"
    if source.column is not None:
        return "table"
    opening = [text for line in lines[:1000] if (text := line.strip())]
    if [text[0] for text in opening[:3:2]] == ["@", "+"]:
        return "fastq"
    if bio.opens_fasta(opening, source.file):
        return "fasta"
    # Prose has commas too, but it has a space after them, and not as many in each line.
    delimiter, rows = delimiter_of(lines), opening[min(len(opening) // 2, 5) :]
    if delimiter and len({row.count(delimiter) for row in rows}) == 1 and delimiter in rows[0]:
        is_prose = any(re.search(rf"{re.escape(delimiter)} +\D", row) for row in rows)
        return "lines" if is_prose and delimiter != "\t" else "table"
    return "lines"
