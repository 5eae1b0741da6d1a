"""FASTA, A3M, FASTQ and SMILES files."""

import io
import re
from pathlib import Path

from gamrl_ray.console import say
from gamrl_ray.errors import UserError, require

FASTA_COMMENTS = ("#", ";", "!")


# A line that no prose has: capitals, nucleotides, or a long run of letters.
RESIDUES = re.compile(r"[A-Z*.\-]+|[ACGTUNacgtun.\-]{4,}|[A-Za-z*.\-]{25,}")


def opens_fasta(opening: list[str], path: Path) -> bool:
    """For a file whose suffix says nothing. A quotation starts with > too."""
    lines = [line for line in opening if not line.startswith(FASTA_COMMENTS)]
    start = next((n for n, line in enumerate(lines[:5]) if line.startswith(">")), None)
    if start is None:
        return False
    sequences = [line for line in lines[start:] if not line.startswith(">")]
    is_clear = sequences and 2 * sum(bool(RESIDUES.fullmatch(x)) for x in sequences) >= len(
        sequences
    )
    if is_clear and not lines[start].startswith("> "):
        return True
    require(
        start and not is_clear,
        f"{path} has a line that starts with >, so it may be FASTA or text: give --format fasta "
        "or --format lines",
    )
    return False


def read_fasta(lines: list[str], path: Path, may_be_a3m: bool = False) -> list[str]:
    """In upper case, since lower case only marks repeats."""
    texts = _fasta_records(lines, path)
    if may_be_a3m and len(set(map(len, texts))) > 1 and any(map(str.isupper, texts[:1])):
        require(
            len({len(_without_insertions(text)) for text in texts}) > 1,
            f"{path} is aligned only without its lower case, as A3M is: give --format a3m to "
            "drop those insertions, or --format fasta to keep them",
        )
    return [text.upper() for text in texts]


def read_a3m(lines: list[str], path: Path) -> list[str]:
    """The alignment's columns, gaps included."""
    texts = _fasta_records(lines, path)
    aligned = list(map(_without_insertions, texts))
    if changed := sum(map(str.__ne__, texts, aligned)):
        say(f"{path}: {changed:,} record(s) lose their insertions; --format fasta keeps them")
    return aligned


def _without_insertions(text: str) -> str:
    return re.sub("[a-z.]", "", text)


def _fasta_records(lines: list[str], path: Path) -> list[str]:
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
    texts = ["".join(text.split()) for _, text in SimpleFastaParser(iter(kept))]
    for number, text in zip(header_lines, texts, strict=True):
        require(text, f"{path}, line {number}: a header with no sequence{advice}")
    return texts


def read_fastq(lines: list[str], path: Path) -> list[str]:
    from Bio.SeqIO.QualityIO import FastqGeneralIterator

    texts: list[str] = []
    try:
        for _, text, _ in FastqGeneralIterator(
            io.StringIO("\n".join(filter(None, map(str.strip, lines))))
        ):
            texts.append(text.upper())
    except ValueError as error:
        where = f"{path}, read {len(texts) + 1}"
        raise UserError(f"{where}: {error}; if this is not FASTQ, use --format lines") from None
    return texts


def read_smiles(lines: list[str]) -> list[str]:
    """A molecule's name follows it, or its CXSMILES |extension|. None starts with the bond #."""
    found = (re.match(r"\s*([^#\s]\S*( \|[^|]*\|)?)", line) for line in lines)
    texts = [each[1] for each in found if each]
    return texts[1:] if texts and "smiles" in texts[0].lower() else texts
