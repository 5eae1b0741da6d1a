"""Writing a sweep's tables, figures and page."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from gamrl_ray.report import search_tables
from gamrl_ray.report.figures import Picture, pictures
from gamrl_ray.report.render import as_csv, as_latex, as_markdown, printable
from gamrl_ray.report.result_tables import Results
from gamrl_ray.report.table import Table, parts
from gamrl_ray.results.ranking import Ranking
from gamrl_ray.storage import write_atomically


def write_report(
    ranking: Ranking, out: Path, importances: search_tables.Importances | None = None
) -> list[Table]:
    """Returns the tables that are meant for reading, the main ones first."""
    results, plan, mark = Results(ranking), ranking.plan, search_tables.partial_mark(ranking)
    panels = [results.panel(panel) for panel in plan.layout.panels]
    main = results.ratios(), *panels, results.comparison(), results.tuning()
    tables = [
        *(replace(each, notes=each.notes + results.policy_notes()) for each in main),
        *results.example(),
        *(search_tables.winners(ranking), search_tables.by_choice(ranking)),
        search_tables.importance(ranking, importances or {}),
        *(search_tables.counts(ranking), search_tables.problems(ranking)),
    ]
    mixed = search_tables.version_notes(ranking)
    flags = [name for name, on in {"partial": mark, "mixed_versions": mixed}.items() if on]
    shown = [replace(x, title=x.title + mark, notes=x.notes + mixed) for x in tables if x.rows]
    brief = "".join(f" ({name.replace('_', ' ')})" for name in flags)
    drawn = pictures(ranking, results, [x for x in panels if x.rows], brief)
    for table in shown:
        write_table(table, out, flags)
    write_atomically(out / "runs.csv", as_csv(search_tables.every_run(ranking)).encode())
    write_atomically(out / "report.html", _page(ranking, shown, drawn, mark).encode())
    for stale in (*out.glob("slice_*.p??"), *out.glob("learning_rate.p??")):
        stale.unlink()
    for picture in drawn:
        write_atomically(out / f"{picture.name}.png", picture.png)
        write_atomically(out / f"{picture.name}.pdf", picture.pdf)
    # A table that has become empty must not live on from an earlier call.
    for name in (table.name for table in tables if not table.rows):
        for suffix in ("csv", "md", "tex", "png", "pdf"):
            (out / f"{name}.{suffix}").unlink(missing_ok=True)
    return shown


def write_table(table: Table, out: Path, flags: Sequence[str]) -> None:
    texts = {"csv": as_csv(table, flags), "md": as_markdown(table), "tex": as_latex(table)}
    for suffix, text in texts.items():
        write_atomically(out / f"{table.name}.{suffix}", text.encode())


def _page(ranking: Ranking, tables: list[Table], drawn: list[Picture], mark: str) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters |= {"parts": parts, "printable": printable}
    images = {each.name: (each.title, base64.b64encode(each.png).decode()) for each in drawn}
    template = pages.get_template("page.html.jinja")
    return template.render(plan=ranking.plan, tables=tables, images=images, mark=mark)
