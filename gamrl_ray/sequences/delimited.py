"""Columns of a CSV or TSV file, as text: 007 keeps its zeros, and nan is a name."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gamrl_ray.errors import UserError, require
from gamrl_ray.sequences.headers import Header, find_top, place_of

SPREADSHEET_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+")
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Delimited:
    path: Path
    lines: list[str]
    header: Header = "auto"

    def rows(self, column: str | None, *others: str) -> Iterator[tuple[int, str, list[str]]]:
        """Each row's line number, its sequence, and its cells in the other columns."""
        top, is_header = find_top(self.lines, column, self.header, self.path)
        where = f"{self.path}, line {top.line + 1}"
        place, *places = (place_of(x or "", top, is_header, where) for x in (column, *others))
        alone = "," if ".csv" in self.path.name.lower() else "\t"
        rows = self._cells(top.line + is_header, top.delimiter if len(top.cells) > 1 else alone)
        plain = [row for row in rows if not self._may_be_note(row, top.width)]
        full = (cells for _, cells in plain if len(cells) > place + (place == 0 < top.width - 1))
        letters, last = set().union(*(x[place] for x in full)), plain[-1][0] if plain else 0
        for number, cells in rows:
            where = f"{self.path}, line {number}"
            if is_header and self._repeats(cells, top.cells, where):
                continue
            if self._may_be_note((number, cells), top.width):
                is_foreign = _is_foreign("".join(cells[place : place + 1]), letters)
                if _is_note(cells, top.width, is_foreign, number > last, where):
                    continue
            require(
                len(cells) > max([place, *places]) and not any(cells[len(top.cells) :]),
                f"{where}: {len(cells)} field(s), where the first row has {len(top.cells)}",
            )
            text = _checked(cells[place], f"{where}: {column!r}")
            require(
                not (len(cells) == 1 < top.width and _is_foreign(text, letters)),
                f"{where}: 1 field; if it is a note, put a # before it",
            )
            yield number, text, [cells[x] for x in places]

    def _may_be_note(self, row: Row, width: int) -> bool:
        """By the line itself, since a # inside quotation marks is text."""
        is_short = sum(map(bool, row[1])) < width
        return self.lines[row[0] - 1].lstrip(" ").startswith("#" if is_short else "# ")

    def _repeats(self, cells: list[str], names: list[str], where: str) -> bool:
        """As where files were joined."""
        if len(names) > 1:
            return [*map(str.casefold, cells)] == [*map(str.casefold, names)]
        require(
            cells != names or self.header == "yes",
            f"{where} repeats the header: remove it, or if it is a sequence give --header yes",
        )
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


def _is_foreign(text: str, letters: set[str]) -> bool:
    """Whether it is unlike the sequences that are made of these letters."""
    new = set(text) - letters
    return not text or " " in new or len(new) > len(set(text)) / 2


def _is_note(cells: list[str], width: int, is_foreign: bool, is_footer: bool, where: str) -> bool:
    """Of a row that starts with #, as an id, a hashtag or a heading may too."""
    filled, is_spaced = sum(map(bool, cells)), cells[0].startswith("# ")
    if is_foreign or (is_footer and filled == 1 < width):
        return True
    require(
        filled > 1 and not is_spaced,
        f"{where} starts with # and may be a note or data: remove it, or quote its first cell",
    )
    return False


def _checked(text: str, where: str) -> str:
    require(text, f"{where} is empty")
    require("\n" not in text, f"{where} holds a line break")
    require(
        not SPREADSHEET_NUMBER.fullmatch(text),
        f"{where} is {text}, which a spreadsheet has rounded: save the column as text",
    )
    return text
