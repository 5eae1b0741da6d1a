"""A table's column as release 1.0 read it, faults included, for the sweeps that rest on that."""

import csv
from pathlib import Path

from gamrl_ray.errors import UserError
from gamrl_ray.sequences.headers import DELIMITERS, MOST_TITLE_LINES


def column_as_released(lines: list[str], column: str, path: Path) -> list[str]:
    """It took the widest row that had the name for the header, and dropped any row like that."""
    tops = [
        (index, delimiter, [cell.strip() for cell in cells])
        for index, line in enumerate(lines[:MOST_TITLE_LINES])
        for delimiter in DELIMITERS
        for cells in csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    ]
    tops.sort(key=lambda top: -sum(map(bool, top[2])))
    try:
        start, delimiter, header, place = next(
            (*top, [*map(spelling, top[2])].index(spelling(column)))
            for spelling in (str, str.casefold)
            for top in tops
            if spelling(column) in map(spelling, top[2])
        )
        if len(header) == 1:
            delimiter = "," if ".csv" in path.name.lower() else "\t"
        body = (line + "\n" for line in lines[start + 1 :])
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
        rows, names = (
            ([cell.strip() for cell in row] for row in reader),
            [*map(str.casefold, header)],
        )
        return [row[place] for row in rows if any(row) and [*map(str.casefold, row)] != names]
    except (StopIteration, IndexError, csv.Error):
        raise UserError(f"release 1.0 could not read {path}") from None
