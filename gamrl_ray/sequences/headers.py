"""Where a table starts, what parts its cells, and whether its first row is a header."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gamrl_ray.errors import UserError, require

Header = Literal["auto", "yes", "no"]
DELIMITERS = "\t,;|"
# The table may have this many lines of titles above it, and is judged by this many rows.
MOST_TITLE_LINES, JUDGED_ROWS = 50, 200
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?")
# In an alphabet as small as DNA's, a column's name stands out.
FEW_LETTERS = 6


@dataclass(frozen=True)
class Top:
    """A row that may be the table's first, with the rows below it."""

    line: int
    delimiter: str
    cells: list[str]
    below: list[list[str]]

    @property
    def width(self) -> int:
        return max((number for number, cell in enumerate(self.cells, 1) if cell), default=0)

    @property
    def support(self) -> float:
        """The share of the rows below that have its shape. A shorter one counts for less."""
        if self.width == 1:
            return 0.4
        fits = [
            1.0
            if self.width <= len(row) and not any(row[self.width :])
            else 0.7 * (1 < len(row) < self.width)
            for row in self.below
        ]
        return sum(fits) / len(fits) if fits else 0.3

    def column(self, place: int) -> list[str]:
        return [row[place] for row in self.below if place < len(row) and row[place]]

    @property
    def numeric(self) -> list[int]:
        columns = {place: self.column(place) for place in range(self.width)}
        return [n for n, cells in columns.items() if cells and all(map(NUMBER.fullmatch, cells))]

    def is_header(self, place: int) -> bool | None:
        """None where the file does not tell."""
        if self.numeric:
            is_counted = self.cells[: self.width] == [*map(str, range(self.width))]
            return is_counted or not all(
                NUMBER.fullmatch(self.cells[n] or "0") for n in self.numeric
            )
        if len(letters := set("".join(self.column(place)))) <= FEW_LETTERS:
            return not set(self.cells[place]) <= letters
        recurs = any(cell in self.column(n) for n, cell in enumerate(self.cells) if n != place)
        return False if recurs else None


def _tops(lines: list[str]) -> list[Top]:
    tops, opening = [], lines[: MOST_TITLE_LINES + JUDGED_ROWS]
    for delimiter in DELIMITERS:
        parsed = (
            next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            for line in opening
        )
        rows = [
            (n, [x.strip() for x in row]) for n, row in enumerate(parsed) if "".join(row).strip()
        ]
        tops += [
            Top(line, delimiter, cells, [x for _, x in rows[n + 1 :] if not x[0].startswith("#")])
            for n, (line, cells) in enumerate(rows)
            if line < MOST_TITLE_LINES
        ]
    return tops


def _likeliest(tops: list[Top]) -> Top | None:
    """Of each shape only the first row competes, so that a row of data never beats its header."""
    firsts: dict[tuple[str, int], Top] = {}
    for top in tops:
        firsts.setdefault((top.delimiter, top.width), top)
    return max(firsts.values(), key=lambda x: (round(x.support, 1), -x.line, x.width), default=None)


def first_row(lines: list[str]) -> Top | None:
    return _likeliest([top for top in _tops(lines) if not top.cells[0].startswith("# ")])


def looks_like_a_table(lines: list[str]) -> bool:
    """Prose has commas too, but not as many in each line, and it has a space after them."""
    top = first_row(lines)
    if top is None or top.width == 1 or top.support < 0.9 or top.line > len(top.below):
        return False
    is_prose = any(f"{top.delimiter} " in line for line in lines[top.line :][:JUDGED_ROWS])
    return top.delimiter == "\t" or bool(top.numeric) or not is_prose


def find_top(lines: list[str], column: str | None, header: Header, path: Path) -> tuple[Top, bool]:
    """The table's first row, and whether it is a header."""
    is_by_place = column is not None and (column.isdecimal() or header == "no")
    if column and is_by_place and (first := first_row(lines)):
        return first, _has_header(first, column, header, path)
    naming = (x for x in _tops(lines) if column and column.casefold() in map(str.casefold, x.cells))
    if named := _likeliest(list(naming)):
        return named, True
    first = first_row(lines)
    names = ", ".join(repr(cell[:40]) for cell in first.cells[:20]) if first else "none"
    problem = "is a table, so it needs --column" if column is None else f"has no column {column!r}"
    raise UserError(
        f"{path} {problem}; its columns are {names}. A number counts them from 1, and if this is "
        "no table, use --format lines"
    )


def _has_header(top: Top, column: str, header: Header, path: Path) -> bool:
    require(column.isdecimal(), "with --header no, give a column by its number")
    if header != "auto":
        return header == "yes"
    if (found := top.is_header(min(max(int(column), 1), top.width) - 1)) is None:
        raise UserError(
            f"{path}, line {top.line + 1} may be a header or data: give --header yes or --header no"
        )
    return found


def place_of(name: str, top: Top, is_header: bool, where: str) -> int:
    """By a column's name, or else by its number."""
    names = top.cells if is_header else []
    spelling = str if name in names else str.casefold
    places = [number for number, cell in enumerate(names) if spelling(cell) == spelling(name)]
    if not places and name.isdecimal():
        require(1 <= int(name) <= top.width, f"{where}: the columns go from 1 to {top.width}")
        return int(name) - 1
    listed = ", ".join(repr(cell[:40]) for cell in top.cells[:20])
    require(places, f"{where}: there is no column {name!r}; the columns are {listed}")
    numbers = " or ".join(str(place + 1) for place in places)
    require(len(places) == 1, f"{where}: two columns are {name!r}; give a number, {numbers}")
    return places[0]
