"""Tables for a paper. A large one is cut into parts, so that each fits a page."""

import re
import textwrap

from gamrl_ray.report.statistics import Estimate
from gamrl_ray.report.table import Table, Value, parts, printable

ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"|": "$|$", "<": "$<$", ">": "$>$", "[": "{[}", "]": "{]}", "*": "{*}", "-": "{-}"}
    | {"π": r"$\pi$", "λ": r"$\lambda$", "‖": r"$\|$", "×": r"$\times$", "Δ": r"$\Delta$"}
    | {"μ": r"$\mu$", "–": "--", "−": "$-$", "`": r"\textasciigrave{}", "±": r"$\pm$"}
    | {"φ": r"$\varphi$", "⟨": r"$\langle$", "⟩": r"$\rangle$", "·": r"$\cdot$", "†": r"\dag{}"}
    | {"β": r"$\beta$", "γ": r"$\gamma$", "≤": r"$\leq$", "\ufffd": "?"}
)
# Of a part: characters across, and lines down. Longer text wraps.
WIDTH, HEIGHT, LONGEST_CELL, LONGEST_HEADING = 110, 36, 48, 14
# A box that is too wide all the same shrinks to the line.
FITTED = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def _escaped(text: str) -> str:
    return printable(text).translate(ESCAPES)


def _stacked(lines: list[str]) -> str:
    if len(lines) == 1:
        return lines[0]
    return r"\begin{tabular}[t]{@{}l@{}}" + r"\\".join(lines) + r"\end{tabular}"


def _lines(value: Value, longest: int = LONGEST_CELL) -> list[str]:
    if isinstance(value, str) and len(value) > longest:
        return textwrap.wrap(printable(value), longest, break_on_hyphens=False) or [""]
    return parts(value)


def _cell(value: Value) -> str:
    first, *others = map(_escaped, _lines(value))
    if not isinstance(value, Estimate):
        return _stacked([first, *others])
    first = rf"\textbf{{\boldmath {first}}}" if value.is_best else first
    return _stacked([first, *(rf"{{\scriptsize {detail}}}" for detail in others)])


def _cut(sizes: dict[int, int], room: int) -> list[list[int]]:
    groups, used = [list[int]()], 0
    for place, size in sizes.items():
        if groups[-1] and used + size > room:
            groups, used = [*groups, []], 0
        groups[-1].append(place)
        used += size
    return groups


def as_latex(table: Table) -> str:
    headings = [_lines(each, LONGEST_HEADING) for each in table.columns.values()]
    cells = [[_lines(value) for value in row] for row in table.rows]
    widths = [
        2 + max(len(x) for lines in column for x in lines)
        for column in zip(headings, *cells, strict=True)
    ]
    keys = [n for n, name in enumerate(table.columns) if name in table.keys]
    others = {n: width for n, width in enumerate(widths) if n not in keys}
    across = _cut(others, WIDTH - sum(widths[n] for n in keys))
    down = _cut({n: max(map(len, row)) for n, row in enumerate(cells)}, HEIGHT)
    pieces = [(sorted(keys + columns), rows) for columns in across for rows in down]
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for number, (columns, rows) in enumerate(pieces, 1):
        part = f", part {number} of {len(pieces)}" * (len(pieces) > 1)
        label = "tab:" + re.sub(r"[^\w-]", "", table.name) + f"-{number}" * (number > 1)
        grid = [[_stacked([*map(_escaped, headings[n])]) for n in columns]]
        grid += [[_cell(table.rows[row][n]) for n in columns] for row in rows]
        heading, *body = (" & ".join(row) + r" \\" for row in grid)
        notes = (
            [*table.notes, *(f"{x}." for x in table.definitions)] if number == len(pieces) else []
        )
        lines += [
            r"\begin{table}[htbp]\centering\small",
            rf"\caption{{{_escaped(table.title + part)}.}}\label{{{label}}}",
            FITTED,
            rf"\begin{{tabular}}{{{'l' * len(columns)}}}",
            *[r"\toprule", heading, r"\midrule", *body, r"\bottomrule"],
            r"\end{tabular}}",
            rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {_escaped(' '.join(notes))}}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"
