"""Reading sequences from a file in any of the formats, or from a folder of splits."""

import json
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from gamrl_ray.errors import UserError, require
from gamrl_ray.options import argument, option
from gamrl_ray.sequences.bio import FASTA_COMMENTS, read_fasta, read_fastq, read_smiles
from gamrl_ray.sequences.delimited import Delimited
from gamrl_ray.sequences.headers import Header, looks_like_a_table
from gamrl_ray.sequences.released import column_as_released
from gamrl_ray.sequences.text import COMPRESSED, composed, from_one_line, read_lines

Format = Literal["auto", "lines", "table", "fasta", "fastq", "smiles", "jsonl"]
SUFFIXES = {
    "table": (".csv", ".tsv", ".tab"),
    "fasta": (".fa", ".fasta", ".fna", ".faa", ".fas"),
    "fastq": (".fq", ".fastq"),
    "smiles": (".smi", ".smiles", ".ism"),
    "jsonl": (".jsonl", ".ndjson"),
}
FOLDER_FILES = ("train.txt", "valid.txt", "test.txt")


def header_option() -> Any:
    return option("auto", "whether a table's first row is a header, for a column given by number")


@dataclass(frozen=True)
class Source:
    file: Path = argument(
        "lines, a table, FASTA, FASTQ, SMILES or JSON lines; or a folder of splits"
    )
    column: str | None = option(None, "the sequences' column or key: a name, or a number from 1")
    format: Format = option("auto", "the file's format")
    _: KW_ONLY
    header: Header = header_option()


@dataclass(frozen=True)
class Reading:
    format: str
    texts: list[str]
    # A folder's own training, validation and test splits.
    parts: list[list[str]] | None = None


def read_sequences(source: Source, keep_blank: bool = False, as_released: bool = False) -> Reading:
    """With `keep_blank`, a blank line in a file of lines is the empty sequence.

    `as_released` repeats the misreadings of release 1.0, for the sweeps that rest on them.
    """
    path = Path(source.file).expanduser()
    if path.is_dir():
        own = Source(path, source.column, source.format, header=source.header)
        files = (replace(own, file=path / name) for name in FOLDER_FILES)
        parts = [read_sequences(each, as_released=as_released).texts for each in files]
        sizes = ", ".join(
            f"{len(x)} in {name}" for name, x in zip(FOLDER_FILES, parts, strict=True)
        )
        return Reading(f"folder ({sizes})", [text for part in parts for text in part], parts)
    lines = read_lines(path)
    require(any(map(str.strip, lines)), f"{path} is empty")
    kind = _format_of(source, lines)
    if as_released and source.format == "auto" and not source.column and kind != "fasta":
        kind = "lines"
    require(
        kind in ("table", "jsonl") or source.column is None,
        f"--column does not go with --format {kind}",
    )
    if as_released and source.column:
        texts = column_as_released(lines, source.column, path)
    elif kind == "table":
        table = Delimited(path, lines, source.header)
        texts = [text for _, text, _ in table.rows(source.column)]
    elif kind == "jsonl":
        texts = [_text_of(*each, source.column) for each in _json_lines(lines, path)]
    elif kind in ("fasta", "fastq"):
        texts = (read_fasta if kind == "fasta" else read_fastq)(lines, path)
    elif kind == "smiles":
        texts = read_smiles(lines)
    else:
        texts = [line.strip() for line in lines if keep_blank or line.strip()]
    if not keep_blank and "" in texts:
        raise UserError(f"{path}, record {texts.index('') + 1} is empty")
    require(texts, f"{path} has no sequences")
    return Reading(kind, texts)


def read_generations(source: Source) -> list[str | list[int]]:
    """As `gamrl sample` prints a language model's: outer spaces count, and `tokens` beat `text`."""
    path, lines = Path(source.file), read_lines(source.file)
    if (kind := _format_of(source, lines)) == "jsonl" and source.column is None:
        return [
            each["tokens"] if isinstance(each.get("tokens"), list) else _value_of(each, where, None)
            for each, where in _json_lines(lines, path)
        ]
    if source.column is None and (kind == "lines" or source.format == "auto"):
        return list(map(from_one_line, lines))
    return list(read_sequences(source).texts)


def _format_of(source: Source, lines: list[str]) -> str:
    if source.format != "auto":
        return source.format
    name = Path(Path(source.file).name.lower())
    suffix = (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix
    named = next((kind for kind, suffixes in SUFFIXES.items() if suffix in suffixes), None)
    content = [text for line in lines[:1000] if (text := line.strip())]
    is_json = content and all(x.startswith('{"') and x.endswith("}") for x in content)
    if named == "jsonl" or (is_json and named != "table"):
        return "jsonl"
    if source.column is not None or named:
        return "table" if source.column is not None else str(named)
    if [text[0] for text in content[:3:2]] == ["@", "+"]:
        return "fastq"
    if any(x.startswith(">") for x in [x for x in content if not x.startswith(FASTA_COMMENTS)][:5]):
        return "fasta"
    return "table" if all("\t" in x for x in content) or looks_like_a_table(lines) else "lines"


def _json_lines(lines: list[str], path: Path) -> list[tuple[dict[str, Any], str]]:
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            raise UserError(f"{path}, line {number} is not JSON") from None
        if line.strip():
            own = record if isinstance(record, dict) else {"text": record}
            records.append((own, f"{path}, line {number}"))
    return records


def _value_of(record: dict[str, Any], where: str, column: str | None) -> str:
    key = column or (next(iter(record)) if len(record) == 1 else "text")
    keys = ", ".join(map(repr, list(record)[:20]))
    require(key in record, f"{where}: give --column one of its keys, {keys}")
    require(isinstance(record[key], str), f"{where}: {key!r} is not text")
    return composed(record[key])


def _text_of(record: dict[str, Any], where: str, column: str | None) -> str:
    text = _value_of(record, where, column).strip()
    require("\n" not in text, f"{where}: the sequence holds a line break")
    return text
