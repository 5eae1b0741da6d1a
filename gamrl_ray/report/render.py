"""Tables for the terminal, Markdown and CSV. Text stays text in each."""

import csv
import io
import re
from collections.abc import Sequence

import rich.box
import rich.table
from rich.text import Text

from gamrl_ray.report.statistics import Estimate
from gamrl_ray.report.table import Table, Value, parts, printable

# An underscore between letters is plain text already, and names are full of them.
MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def for_terminal(table: Table) -> rich.table.Table:
    shown = rich.table.Table(
        title=Text(printable(table.title), "bold"),
        title_justify="left",
        caption=Text("\n".join(map(printable, table.notes)), "dim") if table.notes else None,
        caption_justify="left",
        box=rich.box.SIMPLE_HEAD,
        min_width=60,
        collapse_padding=True,
        pad_edge=False,
    )
    for heading in table.columns.values():
        shown.add_column(Text(printable(heading)), overflow="fold")
    for row in table.rows:
        cells = ([printable(text) for text in parts(value)] for value in row)
        shown.add_row(*(Text.assemble(a, *((f"\n{x}", "dim") for x in b)) for a, *b in cells))
    return shown


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return MARKDOWN.sub(r"\\\g<0>", printable(text))

    def cell(value: Value) -> str:
        return escaped(value) if isinstance(value, str) else " ".join(parts(value))

    rows: list[list[Value]] = [[*table.columns.values()], ["---"] * len(table.columns), *table.rows]
    grid = "\n".join(f"| {' | '.join(map(cell, row))} |" for row in rows)
    terms = ["\n".join(f"- {escaped(x)}" for x in table.definitions)] if table.definitions else []
    return (
        "\n\n".join([f"### {escaped(table.title)}", grid, *map(escaped, table.notes), *terms])
        + "\n"
    )


def as_csv(table: Table, flags: Sequence[str] = ()) -> str:
    """In full precision. An estimate takes the columns NAME, NAME_lo and NAME_hi.

    Each flag, such as "partial", is one more column.
    """
    columns: dict[str, list[Value]] = {}
    for place, name in enumerate(table.columns):
        values = [row[place] for row in table.rows]
        estimates = [value for value in values if isinstance(value, Estimate)]
        if not estimates:
            columns[name] = values
            continue
        fields = {
            "": "mean",
            "_lo": "low",
            "_hi": "high",
            "_seeds": "seeds",
            "_published": "published",
            "_p_holm": "p",
        }
        for suffix, field in fields.items():
            if field in ("mean", "low", "high") or any(
                getattr(x, field) is not None for x in estimates
            ):
                columns[name + suffix] = [getattr(value, field, None) for value in values]
    columns |= {name: ["true"] * len(table.rows) for name in flags}
    text = io.StringIO()
    rows = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(value: Value) -> Value:
    """A spreadsheet would run such text as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
