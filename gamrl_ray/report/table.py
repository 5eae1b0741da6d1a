"""A table as values, before it takes any format."""

from dataclasses import dataclass, field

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


def number(value: float) -> str:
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
    if value.low is not None and value.high is not None and value.low != value.high:
        texts.append(f"[{number(value.low)}, {number(value.high)}]")
    if value.seeds is not None:
        texts.append(f"(n = {value.seeds})")
    if value.published is not None:
        texts.append(f"(published {value.published:g})")
    return texts
