"""Columns of a CSV or TSV file, as text: 007 keeps its zeros, and nan is a name.

A line that is not read as data is named on standard error. One that could be either is refused.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gamrl_ray.console import say
from gamrl_ray.errors import UserError, require
from gamrl_ray.sequences.text import suffix_of

Header = Literal["auto", "yes", "no"]
# A line's number, and its cells.
Row = tuple[int, list[str]]

# The header must be among this many lines, and the delimiter is read from them.
FIRST_LINES = 50
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?")
SPREADSHEET_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+")
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}


def delimiter_of(lines: list[str]) -> str | None:
    """The one that most of the first lines have. A comma between digits may be a decimal one."""
    opening = [line for line in lines if line.strip()][:FIRST_LINES]
    common = [x for x in "\t,;|" if 2 * sum(x in line for line in opening) > len(opening)]
    if common[:2] == [",", ";"] and not re.search(r"\D,|,\D", "\n".join(opening[-3:])):
        return ";"
    return common[0] if common else None


@dataclass(frozen=True)
class Table:
    path: Path
    lines: list[str]
    header: Header = "auto"

    def rows(self, column: str | None, *others: str) -> list[tuple[int, str, list[str]]]:
        """Each row's line number, its text in `column`, and its cells in the other columns."""
        _, places, rows = self._read(column, others)
        return [(number, text, [cells[x] for x in places]) for number, text, cells in rows]

    def named_rows(self, column: str | None) -> list[tuple[int, str, dict[str, str]]]:
        """The same, with all of a row's cells by their columns' names."""
        names, _, rows = self._read(column, ())
        return [
            (number, text, dict(zip(names, cells, strict=False))) for number, text, cells in rows
        ]

    def _read(
        self, column: str | None, others: tuple[str, ...]
    ) -> tuple[list[str], list[int], list[tuple[int, str, list[str]]]]:
        if column is not None and (column.isdecimal() or self.header == "no"):
            names, body, skipped = self._by_number(column)
        else:
            names, body, skipped = self._by_name(column)
        width = len(names) or _usual_width(body)
        place, *places = (self._place(x or "", names, width) for x in (column, *others))
        letters = set().union(*(x[place] for _, x in body if len(x) > max(place, 1)))
        found = []
        for number, cells in body:
            where = f"{self.path}, line {number}"
            if self._repeats_header(cells, names, where) or self._is_note(number, cells, width):
                skipped.append(number)
                continue
            require(
                len(cells) > max([place, *places]) and not any(cells[width:]),
                f"{where}: {len(cells)} field(s), where the table has {width}",
            )
            text = _checked(cells[place], f"{where}: {column!r}")
            require(
                not len(cells) == 1 < width or set(text) <= letters,
                f"{where}: 1 field; if it is a note, put a # before it",
            )
            found.append((number, text, cells))
        if skipped:
            listed = ", ".join(map(str, sorted(skipped)[:5])) + ", ..." * (len(skipped) > 5)
            say(f"{self.path}: {len(skipped)} line(s) are titles, notes or headers: {listed}")
        return names, places, found

    @property
    def _delimiters(self) -> str:
        """Those that the file's suffix allows. Spreadsheets write a .csv with any of them."""
        return {".tsv": "\t", ".tab": "\t", ".csv": ",;\t|"}.get(suffix_of(self.path), "\t,;|")

    def _first_rows(self, delimiters: str) -> Iterator[tuple[int, str, list[str]]]:
        for index, line in enumerate(self.lines[:FIRST_LINES]):
            for delimiter in delimiters:
                reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
                yield index, delimiter, [cell.strip() for cell in next(reader, [])]

    def _by_name(self, column: str | None) -> tuple[list[str], list[Row], list[int]]:
        """The header is the first line that has the name. Also gives the lines above it."""
        naming = [
            (index, delimiter, cells)
            for index, delimiter, cells in self._first_rows(self._delimiters)
            if column and column.casefold() in map(str.casefold, cells)
        ]
        if not naming:
            raise self._no_such_column(column)
        # A note above the header may list the columns too.
        naming = [x for x in naming if not self.lines[x[0]].startswith("# ")] or naming
        start, delimiter, names = naming[0]
        if len(names) == 1 and (wider := next((x for x in naming if len(x[2]) > 1), None)):
            raise UserError(
                f"{self.path}, lines {start + 1} and {wider[0] + 1} could each be the header: "
                "remove the first if it is a title, or quote the second if it is data"
            )
        above = [n for n in range(1, start + 1) if self.lines[n - 1].strip(" \t,;")]
        return names, self._cells(start + 1, delimiter), above

    def _no_such_column(self, column: str | None) -> UserError:
        rows = [x[2] for x in self._first_rows(self._common_delimiter) if any(x[2])]
        names = max(rows, key=lambda cells: sum(map(bool, cells)), default=[])
        problem = f"has no column {column!r}" if column else "is a table, so it needs --column"
        return UserError(
            f"{self.path} {problem}; its columns are {_listed(names)}. A number counts them from "
            "1, and if this is no table, use --format lines"
        )

    @property
    def _common_delimiter(self) -> str:
        found = delimiter_of(self.lines)
        return found if found and found in self._delimiters else self._delimiters[0]

    def _by_number(self, column: str) -> tuple[list[str], list[Row], list[int]]:
        require(column.isdecimal(), "with --header no, give a column by its number")
        rows = self._cells(0, self._common_delimiter)
        require(rows, f"{self.path} has no sequences")
        if self.header == "no":
            return [], rows, []
        width = _usual_width(rows)
        place = self._place(column, [], width)
        start = next((n for n, row in enumerate(rows) if not self._is_note(*row, width)), 0)
        (number, first), below, notes = rows[start], rows[start + 1 :], [n for n, _ in rows[:start]]
        if self.header == "yes":
            return first, below, notes
        is_header = _is_header(first, [x for _, x in below if len(x) == width], place)
        require(
            is_header is not None,
            f"{self.path}, line {number} may be a header or data: give --header yes or --header no",
        )
        return (first, below, [*notes, number]) if is_header else ([], rows, [])

    def _place(self, name: str, names: list[str], width: int) -> int:
        """By a column's name, or else by its number."""
        spelling = str if name in names else str.casefold
        places = [n for n, cell in enumerate(names) if spelling(cell) == spelling(name)]
        if not places and name.isdecimal():
            require(1 <= int(name) <= width, f"{self.path}: the columns go from 1 to {width}")
            return int(name) - 1
        require(places, f"{self.path} has no column {name!r}; the columns are {_listed(names)}")
        numbers = " or ".join(str(place + 1) for place in places)
        require(
            len(places) == 1, f"{self.path}: two columns are {name!r}; give a number, {numbers}"
        )
        return places[0]

    def _repeats_header(self, cells: list[str], names: list[str], where: str) -> bool:
        """Files that were joined repeat it."""
        if len(names) > 1:
            return [*map(str.casefold, cells)] == [*map(str.casefold, names)]
        require(
            cells != names or self.header == "yes",
            f"{where} repeats the header: remove it, or if it is a sequence give --header yes",
        )
        return False

    def _is_note(self, number: int, cells: list[str], width: int) -> bool:
        """An id, a colour, a hashtag or a heading can start with # too, so its shape decides."""
        if not self.lines[number - 1].lstrip(" ").startswith("#"):
            return False
        if len(cells) == 1 < width:
            require(
                " " in cells[0] or number in (1, len(self.lines)), _note_or_data(self.path, number)
            )
            return True
        rest = [cell for cell in cells[1:] if cell]
        has_data = all(map(NUMBER.fullmatch, rest)) if cells[0].startswith("# ") else True
        is_whole = len(cells) >= width and (rest or (width == 1 and " " not in cells[0]))
        require(is_whole and has_data, _note_or_data(self.path, number))
        return False

    def _cells(self, start: int, delimiter: str) -> list[Row]:
        """Tabs need no quoting, so there it counts only if the whole file follows its rules."""
        if delimiter != "\t":
            return self._parsed(start, delimiter, quotes=True)
        try:
            rows = self._parsed(start, delimiter, quotes=True)
            if not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells):
                return rows
        except UserError:
            pass
        return self._parsed(start, delimiter, quotes=False)

    def _parsed(self, start: int, delimiter: str, quotes: bool) -> list[Row]:
        stray_spaces = re.compile(f'(?<=") +(?={re.escape(delimiter)}|$)')
        reader = csv.reader(
            (stray_spaces.sub("", line) + "\n" for line in self.lines[start:]),
            delimiter=delimiter,
            skipinitialspace=True,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        )
        rows, ended = [], 0
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    rows.append((start + ended + 1, cells))
                ended = reader.line_num
        except csv.Error as error:
            cause = "a quotation mark is not closed" if "end of data" in str(error) else error
            if "expected after" in str(error):
                cause = (
                    'a quotation mark is out of place: quote the whole cell, and double a " in it'
                )
            raise UserError(f"{self.path}, line {start + ended + 1}: {cause}") from None
        return rows


def _note_or_data(path: Path, number: int) -> str:
    return (
        f"{path}, line {number} starts with # and may be a note or data: remove it, or quote its "
        "first cell"
    )


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _is_header(first: list[str], below: list[list[str]], place: int) -> bool | None:
    """Only a column of numbers can tell. None where the file leaves a doubt."""
    columns = list(zip(*below, strict=True))
    if len(first) != len(columns) or first == [*map(str, range(len(first)))]:
        return None
    above_numbers = [
        cell
        for cell, column in zip(first, columns, strict=True)
        if cell.lower() not in MISSING and all(map(NUMBER.fullmatch, column))
    ]
    if above_numbers and all(map(NUMBER.fullmatch, above_numbers)):
        return False
    is_unlike = set(first[place]) - set("".join(columns[place]))
    return True if is_unlike and above_numbers else None


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) or "none"


def _checked(text: str, where: str) -> str:
    require(text, f"{where} is empty")
    require(
        not SPREADSHEET_NUMBER.fullmatch(text),
        f"{where} is {text}, which a spreadsheet has rounded: save the column as text",
    )
    return text
