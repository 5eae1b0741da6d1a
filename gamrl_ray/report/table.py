"""A table as values, before it takes any format."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from gamrl_ray.report.statistics import Estimate
from gamrl_ray.results.cells import ALGORITHM, SIZE, Cell
from gamrl_ray.results.plan import Plan

Value = str | int | float | Estimate | None
DASH = "–"


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    # From each column's name in a CSV file to its heading.
    columns: dict[str, str]
    rows: list[list[Value]]
    notes: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    # The columns that each part repeats, where a table is too wide for a page.
    keys: Collection[str] = ("sweep", SIZE, ALGORITHM)

    def for_reading(self) -> "Table":
        """Without the columns of estimates that have no value at all. A CSV file keeps them."""
        kept = [
            n
            for n in range(len(self.columns))
            if not all(isinstance(x := row[n], Estimate) and x.mean is None for row in self.rows)
        ]
        columns = dict(list(self.columns.items())[n] for n in kept)
        return replace(self, columns=columns, rows=[[row[n] for n in kept] for row in self.rows])


def axis_columns(plan: Plan, *without: str) -> dict[str, str]:
    """The columns that say which cell a row is of."""
    return {x: plan.layout.size_label if x == SIZE else x for x in plan.axes if x not in without}


def axis_values(plan: Plan, cell: Cell, *without: str) -> list[Value]:
    """An option's value is shown as it was given, and not rounded as a figure is."""
    values = {x: cell.get(x) for x in plan.axes if x not in without}
    return [x if name == SIZE or x is None else str(x) for name, x in values.items()]


def in_words(plan: Plan, cell: Cell) -> str:
    """As in |D| = 500, policy = copy. It leaves the algorithm out."""
    size = [f"{plan.layout.size_label} = {cell.size:,}"] if SIZE in cell else []
    return ", ".join([*size, *(f"{axis} = {value}" for axis, value in cell.options.items())])


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def number(value: float) -> str:
    return _digits(value).replace("-", "−")


def _digits(value: float) -> str:
    size = abs(value)
    if isinstance(value, int) or size >= 1000:
        return f"{value:,.0f}"
    if size >= 10:
        return f"{value:.1f}" if size >= 100 else f"{value:.2f}"
    return f"{value:.4f}" if size >= 0.01 else f"{value:.3g}"


def parts(value: Value) -> list[str]:
    """A value as text, followed by any details that belong beside or under it."""
    if not isinstance(value, Estimate):
        return [DASH if value is None else value if isinstance(value, str) else number(value)]
    texts = parts(value.mean)
    texts[0] += "†" * value.is_clear
    if value.sd is not None:
        texts.append(f"± {number(value.sd)}")
    elif value.low is not None and value.high is not None and value.low != value.high:
        texts.append(f"[{number(value.low)}, {number(value.high)}]")
    if value.seeds is not None:
        texts.append(f"(n = {value.seeds})")
    if value.published is not None:
        texts.append(f"(published {value.published:g})")
    return texts
