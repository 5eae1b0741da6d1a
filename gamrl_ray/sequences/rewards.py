"""Reading a table of sequences and their measured rewards."""

import math
import re
from collections.abc import Callable
from pathlib import Path

from gamrl_ray.errors import UserError, require
from gamrl_ray.sequences.tables import MISSING, Header, Table
from gamrl_ray.sequences.text import read_lines

MAX_ROWS = 1_500_000
SUMMARY = re.compile(r"(grand )?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


def read_log_rewards(
    path: Path,
    column: str | None,
    reward: str,
    is_log: bool,
    spelling: Callable[[str], str] = str,
    header: Header = "auto",
) -> dict[str, float]:
    """By sequence. One may be listed again, with the same reward."""
    lines = read_lines(path)
    require(any(map(str.strip, lines)), f"{path} is empty")
    require(len(lines) <= MAX_ROWS + 1, f"{path} is past the limit of {MAX_ROWS:,} rows")
    require(column != reward, f"{column!r} cannot hold both the sequences and their rewards")
    found: dict[str, tuple[float, int]] = {}
    total = 0.0
    rows = Table(path, lines, header).rows(column, reward)
    for above, (number, text, (cell,)) in enumerate(rows):
        require("\n" not in text, f"{path}, line {number}: {column!r} holds a line break")
        value = _log_reward(cell, is_log, f"{path}, line {number}: {reward!r}")
        if above > 1 and SUMMARY.fullmatch(text):
            # "mean" is also a word and a peptide, so the value has to fit too.
            require(
                not any(math.isclose(float(cell), x, rel_tol=0.01) for x in (total, total / above)),
                f"{path}, line {number}: {text!r} sums up the rows above it; remove it, "
                "or if it is a sequence move it to the top",
            )
        total += float(cell)
        first, line = found.setdefault(spelling(text), (value, number))
        if first != value:
            raise UserError(
                f"{path}, lines {line} and {number}: {text[:40]!r} has two different rewards; "
                "keep one, or their mean"
            )
    require(found, f"{path} has no sequences")
    require(max(found.values())[0] > -math.inf, f"{path}: every reward is 0")
    return {text: value for text, (value, _) in found.items()}


def _log_reward(cell: str, is_log: bool, where: str) -> float:
    if cell.lower() in MISSING:
        raise UserError(f"{where} is missing: give it a value, or remove the row for a reward of 0")
    try:
        value = float(cell)
    except ValueError:
        advice = ": write it with a decimal point and no comma" if "," in cell else ""
        raise UserError(f"{where} is {cell[:40]!r}, not a number{advice}") from None
    require(value < math.inf, f"{where} is {cell[:40]}, which is not finite")
    if is_log:
        return value
    require(value >= 0, f"{where} is {cell}, below 0; for logarithms, use --log-reward")
    if value == 0 and re.match(r"[^eE]*[1-9]", cell):
        raise UserError(f"{where} is {cell[:40]}, too small to hold: use --log-reward")
    return math.log(value) if value else -math.inf
