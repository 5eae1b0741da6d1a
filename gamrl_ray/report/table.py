"""A table as values, before it takes any format."""

from dataclasses import dataclass, field, replace

from gamrl_ray.report.statistics import Estimate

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

    def for_reading(self) -> "Table":
        """Without the columns of estimates that have no value at all. A CSV file keeps them."""
        kept = [
            n
            for n in range(len(self.columns))
            if not all(isinstance(x := row[n], Estimate) and x.mean is None for row in self.rows)
        ]
        columns = dict(list(self.columns.items())[n] for n in kept)
        return replace(self, columns=columns, rows=[[row[n] for n in kept] for row in self.rows])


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
