"""Reading sentence pairs."""

from collections.abc import Sequence
from pathlib import Path

from gamrl_ray.errors import require
from gamrl_ray.sequences.readers import Source, read_texts, stated_format
from gamrl_ray.sequences.text import read_lines

Pair = tuple[str, str]
MAX_CHARACTERS = 2000


def tidy(sentence: str, where: str) -> str:
    require(
        len(sentence) <= MAX_CHARACTERS,
        f"{where}: {len(sentence):,} characters, and the limit is {MAX_CHARACTERS:,} a sentence",
    )
    return " ".join(sentence.split())


def read_pairs(files: Sequence[str | Path]) -> list[Pair]:
    """From one file of tab-separated pairs, or from two aligned files."""
    require(
        len(files) in (1, 2),
        f"give one file of tab-separated pairs or two aligned files, not {len(files)} files",
    )
    rows = _tab_separated(files[0]) if len(files) == 1 else _aligned(*files)
    pairs = []
    for line, row in enumerate(rows, 1):
        places = [f"{file}, line {line}" for file in (files[0], files[-1])]
        source, target = map(tidy, row, places)
        if source or target:
            require(source, f"{places[0]}: the source is empty")
            require(target, f"{places[1]}: the target is empty")
            pairs.append((source, target))
    require(pairs, f"{files[0]} has no sentence pairs")
    return pairs


def _tab_separated(path: str | Path) -> list[Pair]:
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        source, tab, rest = line.partition("\t")
        require(tab or not line.strip(), f"{path}, line {number}: no tab between source and target")
        rows.append((source, rest.partition("\t")[0]))
    return rows


def _aligned(source_path: str | Path, target_path: str | Path) -> list[Pair]:
    sources, targets = (
        read_texts(
            Source(Path(path), format=stated_format(Source(Path(path))) or "lines"), True
        ).texts
        for path in (source_path, target_path)
    )
    for lines in (sources, targets):
        while lines and not lines[-1].strip():
            lines.pop()
    require(
        len(sources) == len(targets),
        f"{source_path} has {len(sources):,} lines and {target_path} has {len(targets):,}, so "
        f"line {min(len(sources), len(targets)) + 1:,} has no partner",
    )
    return list(zip(sources, targets, strict=True))
