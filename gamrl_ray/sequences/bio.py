"""FASTA, FASTQ and SMILES files."""

import io
import re
from pathlib import Path

from gamrl_ray.errors import UserError, require

FASTA_COMMENTS = ("#", ";", "!")


def read_fasta(lines: list[str], path: Path) -> list[str]:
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
    """A molecule's name follows its first space, and no molecule starts with a bond."""
    texts = [line.split()[0] for line in lines if line.strip() and not line.startswith("#")]
    return texts[1:] if texts and "smiles" in texts[0].lower() else texts
