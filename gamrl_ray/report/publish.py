"""Writing a sweep's tables, figures and page."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from gamrl_ray.report import search_tables
from gamrl_ray.report.axis_tables import along, pivots
from gamrl_ray.report.figures import Picture, pictures
from gamrl_ray.report.glossary import symbols_in
from gamrl_ray.report.latex import as_latex
from gamrl_ray.report.render import as_csv, as_markdown
from gamrl_ray.report.result_tables import Results
from gamrl_ray.report.statistics import Estimate
from gamrl_ray.report.summary import what_was_found, what_was_run
from gamrl_ray.report.table import Table, parts, printable
from gamrl_ray.results.ownership import replace_files
from gamrl_ray.results.ranking import Ranking


def write_report(
    ranking: Ranking,
    out: Path,
    importances: search_tables.Importances | None = None,
    shows_sd: bool = False,
    pivot: tuple[str | None, str | None] | None = None,
) -> list[Table]:
    """Returns the tables that are meant for reading, the main ones first.

    `pivot` names the axes of the rows and the columns of further tables.
    """
    results, plan, mark = (
        Results(ranking, shows_sd),
        ranking.plan,
        search_tables.partial_mark(ranking),
    )
    panels = [results.panel(panel) for panel in plan.layout.panels]
    main = [results.ratios(), *panels, results.comparison()]
    main += [*(along(results, axis) for axis in plan.grid), results.tuning()]
    main += pivots(results, *pivot) if pivot else []
    tables = [
        *(replace(each, notes=each.notes + results.policy_notes()) for each in main),
        *results.example(),
        *(search_tables.front(ranking), search_tables.winners(ranking)),
        search_tables.by_choice(ranking),
        search_tables.importance(ranking, importances or {}),
        *(search_tables.counts(ranking), search_tables.problems(ranking)),
    ]
    flags, keys = ["partial"] * bool(mark), ["sweep", *plan.axes]
    shown = [replace(x, title=x.title + mark, keys=keys) for x in tables if x.rows]
    drawn = pictures(ranking, results, [x for x in panels if x.rows], " (partial)" * bool(mark))
    files = {name: content for x in shown for name, content in table_files(x, flags).items()}
    files["runs.csv"] = as_csv(search_tables.every_run(ranking)).encode()
    files["report.html"] = _page(ranking, results, shown, drawn, mark).encode()
    for picture in drawn:
        files |= {f"{picture.name}.png": picture.png, f"{picture.name}.pdf": picture.pdf}
    optional = [f"{x.name}.{suffix}" for x in tables for suffix in ("csv", "md", "tex")]
    replace_files(out, "report", files, optional)
    return shown


def _defined(table: Table) -> Table:
    """As it is read, with every symbol in it defined."""
    table = table.for_reading()
    names = [x for row in table.rows for x in row if isinstance(x, str)]
    texts = [table.title, *table.columns.values(), *table.notes, *table.definitions, *names]
    has_best = any(isinstance(x, Estimate) and x.is_best for row in table.rows for x in row)
    bold = ["Bold, where the format has it: the best mean, which may be so by chance"] * has_best
    return replace(table, definitions=table.definitions + symbols_in(texts) + bold)


def table_files(table: Table, flags: Sequence[str] = ()) -> dict[str, bytes]:
    read = _defined(table)
    texts = {"csv": as_csv(table, flags), "md": as_markdown(read), "tex": as_latex(read)}
    return {f"{table.name}.{suffix}": text.encode() for suffix, text in texts.items()}


def _page(
    ranking: Ranking, results: Results, tables: list[Table], drawn: list[Picture], mark: str
) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters |= {"parts": parts, "printable": printable, "symbols": symbols_in}
    pages.filters["base64"] = lambda content: base64.b64encode(content).decode()
    # Only the comparison has every algorithm, so it comes first.
    ordered = sorted(map(_defined, tables), key=lambda table: table.name != "league")
    return pages.get_template("page.html.jinja").render(
        plan=ranking.plan,
        opening=[what_was_run(ranking), *what_was_found(results)],
        tables=[table for table in ordered if len(table.columns) > 1 or table.name != "ratios"],
        pictures={each.name: each for each in drawn},
        mark=mark,
    )
