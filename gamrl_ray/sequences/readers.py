"""Reading sequences from lines, tables, FASTA files and folders."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gamrl_ray.errors import require
from gamrl_ray.options import argument, option
from gamrl_ray.sequences.delimited import read_column
from gamrl_ray.sequences.text import read_lines

TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
FASTA_SUFFIXES = {".fa", ".fasta", ".fna", ".faa", ".fas"}
FASTA_COMMENTS = ("#", ";", "!")
FOLDER_FILES = ("train.txt", "valid.txt", "test.txt")


@dataclass(frozen=True)
class Source:
    file: Path = argument("lines, CSV, TSV or FASTA, maybe gzipped; or a folder of three splits")
    column: str | None = option(None, "the table's column that holds the sequences")
    format: Literal["auto", "lines", "table", "fasta"] = option("auto", "the file's format")


@dataclass(frozen=True)
class Reading:
    format: str
    texts: list[str]
    # A folder's own training, validation and test splits.
    parts: list[list[str]] | None = None


def read_sequences(source: Source, keep_blank: bool = False) -> Reading:
    """With `keep_blank`, a blank line in a file of lines is the empty sequence."""
    path = Path(source.file).expanduser()
    if path.is_dir():
        files = (Source(path / name, source.column, source.format) for name in FOLDER_FILES)
        parts = [read_sequences(each).texts for each in files]
        sizes = ", ".join(
            f"{len(x)} in {name}" for name, x in zip(FOLDER_FILES, parts, strict=True)
        )
        return Reading(f"folder ({sizes})", [text for part in parts for text in part], parts)
    lines = read_lines(path)
    require(any(map(str.strip, lines)), f"{path} is empty")
    kind = _format_of(path, lines, source.column) if source.format == "auto" else source.format
    require(kind == "table" or source.column is None, f"--column does not go with --format {kind}")
    if kind == "table":
        texts = read_column(lines, source.column, path)
    elif kind == "fasta":
        texts = _read_fasta(lines, path)
    else:
        texts = [line.strip() for line in lines if keep_blank or line.strip()]
    require(texts, f"{path} has no sequences")
    return Reading(kind, texts)


def _format_of(path: Path, lines: list[str], column: str | None) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if column is not None or suffix in TABLE_SUFFIXES:
        return "table"
    content = [text for line in lines[:1000] if (text := line.strip())]
    opening = [text for text in content if not text.startswith(FASTA_COMMENTS)][:5]
    if suffix in FASTA_SUFFIXES or any(text.startswith(">") for text in opening):
        return "fasta"
    return "table" if all("\t" in text for text in content) else "lines"


def _read_fasta(lines: list[str], path: Path) -> list[str]:
    """In upper case, since lower case only marks repeats."""
    # Imported here, so that other formats work on a machine with PyTorch alone.
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    advice = "; if this is not FASTA, use --format lines"
    kept, header_lines = [], []
    for number, line in enumerate(map(str.strip, lines), 1):
        where = f"{path}, line {number}"
        if not line or line.startswith(FASTA_COMMENTS):
            continue
        if line.startswith(">"):
            header_lines.append(number)
        elif not header_lines:
            require(not line.isalpha(), f"{where}: a sequence before the first > header{advice}")
            continue
        elif stray := re.search(r"[^A-Za-z*.\-\s]", line):
            require(False, f"{where}: {stray[0]!r} is no residue{advice}")
        kept.append(line)
    texts = ["".join(text.split()).upper() for _, text in SimpleFastaParser(iter(kept))]
    for number, text in zip(header_lines, texts, strict=True):
        require(text, f"{path}, line {number}: a header with no sequence{advice}")
    return texts
