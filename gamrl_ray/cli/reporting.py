"""gamrl status, tables, upload and dashboard."""

import pkgutil
import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from rich.console import Console

from gamrl_ray.cli.parsing import Parser
from gamrl_ray.console import say
from gamrl_ray.errors import UserError, require
from gamrl_ray.report import search_tables
from gamrl_ray.report.render import for_terminal
from gamrl_ray.report.table import Table
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.mirror import folder_at
from gamrl_ray.results.ownership import replace_files
from gamrl_ray.storage import file_name
from gamrl_ray.sweep.settings import RESULTS
from gamrl_ray.tasks import TASKS
from gamrl_ray.tracking.content import ranking_from
from gamrl_ray.tracking.tracker import Tracker


def _print(tables: Iterable[Table]) -> None:
    console = Console(width=shutil.get_terminal_size((200, 0)).columns)
    for table in tables:
        if table.rows:
            console.print(for_terminal(table.for_reading()), "")


def _usual_folder() -> Path:
    found = sorted(path.parent for path in RESULTS.glob("*/sweep.json"))
    if RESULTS / "motif" in found:
        return RESULTS / "motif"
    require(found, f"there is no sweep under {RESULTS}/: run one, or name its folder")
    require(len(found) == 1, f"name one of these sweeps: {', '.join(map(str, found))}")
    return found[0]


def status(parser: Parser, argv: Sequence[str]) -> None:
    parser.add_argument("folder", nargs="?", metavar="DIR", help="the sweep's folder or mirror")
    folder = folder_at(parser.parse_args(argv).folder or _usual_folder())
    ranking = folder.ranking(say)
    runs = ranking.runs()
    print(f"Sweep {ranking.plan.name}: {len(runs)} of {ranking.planned_runs()} runs have ended.\n")
    builders = (search_tables.best_so_far, search_tables.winners, search_tables.problems)
    _print(build(ranking) for build in builders)
    if failed := [run for run in runs if run.status == "failed"]:
        print(f"Tracebacks are in the records, as in {folder.record_path(failed[0].run_id)}")


def tables(parser: Parser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "folders", nargs="*", metavar="DIR", help="several are compared (default: results/motif)"
    )
    parser.add_argument("--wandb", metavar="ENTITY/PROJECT", help="read the runs from W&B instead")
    parser.add_argument("--sweep", metavar="NAME", help="which sweep, if the project has several")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="(default: DIR/tables, or DIR/comparison)"
    )
    parser.add_argument(
        "--all", action="store_true", help="print every table, not just the results"
    )
    parser.add_argument("--sd", action="store_true", help="show mean ± sd, and not intervals")
    parser.add_argument("--rows", metavar="AXIS", help="print the results by this axis")
    parser.add_argument("--columns", metavar="AXIS", help="and by this one (default: algorithm)")
    arguments = parser.parse_args(argv)
    pivot = (arguments.rows, arguments.columns) if arguments.rows or arguments.columns else None
    require(not pivot or len(arguments.folders) < 2, "--rows and --columns go with one sweep")
    require(not arguments.sd or len(arguments.folders) < 2, "--sd goes with one sweep")
    require(arguments.wandb or not arguments.sweep, "--sweep goes with --wandb")
    require(not arguments.wandb or len(arguments.folders) < 2, "--wandb reads one sweep")
    if len(arguments.folders) > 1:
        _compare(arguments.folders, arguments.out)
        return
    from gamrl_ray.report.publish import write_report
    from gamrl_ray.sweep.studies import Database, importances

    named = arguments.folders[0] if arguments.folders else None
    if arguments.wandb:
        from gamrl_ray.tracking.client import fetch_runs

        ranking = ranking_from(fetch_runs(arguments.wandb), arguments.wandb, arguments.sweep)
        folder = SweepFolder(named or RESULTS / file_name(ranking.plan.name))
    elif named and "://" in named:
        ranking = folder_at(named).ranking(say)
        folder = SweepFolder(RESULTS / file_name(ranking.plan.name))
    else:
        folder = SweepFolder(named or _usual_folder())
        ranking = folder.ranking(say)
        # A running sweep keeps it up to date itself, and a read-only folder goes without.
        with suppress(UserError), folder.locked():
            Database(folder.optuna_path, ranking, say)
    out, layout = (arguments.out or folder.tables).expanduser(), ranking.plan.layout
    main = {"ratios", "tuning", "problems", *(panel.name for panel in layout.panels)}
    in_ratios = {
        side[0] for ratio in layout.ratios for side in (ratio.numerator, ratio.denominator)
    }
    if ranking.plan.grid:
        main = {"league", "tuning", "problems", *(f"along_{axis}" for axis in ranking.plan.grid)}
    elif set(ranking.plan.algorithms) - in_ratios:
        main.add("league")
    written = write_report(ranking, out, importances(ranking), arguments.sd, pivot)
    if pivot:
        main = {table.name for table in written if table.name.startswith("pivot")}
    if not any(table.name in main for table in written):
        main.add("counts")
    _print(table for table in written if arguments.all or table.name in main)
    say(f"All tables and figures are in {out / 'report.html'}, and beside it as separate files.")


def _compare(names: list[str], out: Path | None) -> None:
    from gamrl_ray.report.across_sweeps import compare_sweeps
    from gamrl_ray.report.publish import table_files

    require(len(set(names)) == len(names), "a sweep is named twice")
    table = compare_sweeps({name: folder_at(name).ranking(say) for name in names})
    out = (out or Path(RESULTS if "://" in names[0] else names[0], "comparison")).expanduser()
    replace_files(out, "comparison", table_files(table))
    _print([table])
    say(f"The table is in {out}, as sweeps.csv, .md and .tex.")


def upload(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("folder", metavar="DIR", help="the sweep's folder")
    parser.add_argument("path", nargs="?", metavar="ENTITY/PROJECT", help="(default: yours)")
    arguments = parser.parse_args(argv)
    folder = SweepFolder(arguments.folder)
    plan = folder.read_plan()
    from gamrl_ray.sweep.studies import importances

    with folder.locked(), closing(Tracker(folder, "online", arguments.path)) as tracker:
        tracker.start()
        if not tracker.finish(importances):
            return 1
    say(f"W&B has every run of {plan.name}.")
    return 0


def dashboard(parser: Parser, argv: Sequence[str]) -> None:
    parser.add_argument("path", metavar="ENTITY/PROJECT")
    parser.add_argument(
        "--folder", metavar="DIR", help="a sweep to suit (default: the motif study)"
    )
    arguments = parser.parse_args(argv)
    from gamrl_ray.tracking.client import save_workspace

    if arguments.folder:
        plan = SweepFolder(arguments.folder).read_plan()
        name, layout, searched = plan.task, plan.layout, [*plan.grid, *plan.searched]
    else:
        task = pkgutil.resolve_name(TASKS["motif"][0])()
        name, layout = task.name, task.layout()
        spaces = [task.space(task.algorithms()[each]) for each in task.default_algorithms()]
        searched = list(dict.fromkeys(setting for space in spaces for setting in space))
    print(save_workspace(arguments.path, name, layout, searched))
