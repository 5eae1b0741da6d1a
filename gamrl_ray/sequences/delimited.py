"""Columns of a CSV or TSV file, as text: 007 keeps its zeros, and nan is a name."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from gamrl_ray.errors import UserError, require

DELIMITERS = "\t,;|"
# The header may have this many lines of titles above it.
MOST_TITLE_LINES = 50
SPREADSHEET_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+")


def _find_header(
    lines: list[str], column: str | None, path: Path, advice: str
) -> tuple[int, str, list[str]]:
    """The index, delimiter and cells of the widest line near the top that names the column."""
    candidates = [
        (index, delimiter, [cell.strip() for cell in cells])
        for index, line in enumerate(lines[:MOST_TITLE_LINES])
        for delimiter in DELIMITERS
        for cells in csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    ]
    candidates.sort(key=lambda candidate: -sum(map(bool, candidate[2])))
    for spelling in (str, str.casefold):
        for index, delimiter, cells in candidates:
            if column is not None and spelling(column) in map(spelling, cells):
                respelled = [column if spelling(x) == spelling(column) else x for x in cells]
                return index, delimiter, respelled
    names = ", ".join(repr(cell[:40]) for cell in candidates[0][2][:20]) if candidates else "none"
    problem = "is a table, so it needs --column" if column is None else f"has no column {column!r}"
    raise UserError(f"{path} {problem}; its columns are {names}{advice}")


def read_column(lines: list[str], column: str | None, path: Path) -> list[str]:
    return [text for _, text, _ in read_rows(lines, column, path)]


def read_rows(
    lines: list[str], column: str | None, path: Path, *others: str
) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's line number, its sequence, and its cells in the other columns."""
    advice = "" if others else ". With no header, use --format lines"
    start, delimiter, header = _find_header(lines, column, path, advice)
    place, *places = (
        _place(header, x or "", f"{path}, line {start + 1}") for x in (column, *others)
    )
    width = max(number for number, cell in enumerate(header, 1) if cell)
    if len(header) == 1:
        delimiter = "," if ".csv" in path.name.lower() else "\t"
    body = (line + "\n" for line in lines[start + 1 :])
    rows, ended = csv.reader(body, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for row in rows:
            number, ended = start + 2 + ended, rows.line_num
            where, cells = f"{path}, line {number}", [cell.strip() for cell in row]
            if not any(cells) or [*map(str.casefold, cells)] == [*map(str.casefold, header)]:
                continue
            require(
                len(cells) >= width and not any(cells[len(header) :]),
                f"{where}: {len(cells)} field(s), where the header has {len(header)}",
            )
            swallowed = any(cell.count(delimiter) >= width - 1 and "\n" in cell for cell in cells)
            require(not swallowed, f"{where}: a quotation mark is not closed")
            yield number, _checked(cells[place], f"{where}: {column!r}"), [cells[x] for x in places]
    except csv.Error as error:
        raise UserError(f"{path}, line {start + 2 + ended}: {error}") from None


def _place(header: list[str], name: str, where: str) -> int:
    spelling = str if name in header else str.casefold
    places = [number for number, cell in enumerate(header) if spelling(cell) == spelling(name)]
    names = ", ".join(repr(cell[:40]) for cell in header[:20])
    require(places, f"{where}: there is no column {name!r}; the columns are {names}")
    require(len(places) == 1, f"{where}: two columns are {name!r}")
    return places[0]


def _checked(text: str, where: str) -> str:
    require(text, f"{where} is empty")
    require("\n" not in text, f"{where} holds a line break")
    require(
        not SPREADSHEET_NUMBER.fullmatch(text),
        f"{where} is {text}, which a spreadsheet has rounded: save the column as text",
    )
    return text
