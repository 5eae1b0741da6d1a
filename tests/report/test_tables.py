import csv
import html
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from gamrl_ray.report.latex import as_latex
from gamrl_ray.report.publish import write_report
from gamrl_ray.report.result_tables import Results
from gamrl_ray.report.statistics import Estimate, estimate, ratios
from gamrl_ray.report.table import Table, parts
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.ranking import Ranking
from tests.support.toy import ToyTask, sweep_here

HOSTILE = r"=<script>_a_ *b* | $c^2$ \end{table} 100% [red]&amp; {{ 1 }}"
pytestmark = pytest.mark.xdist_group("tables")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = SweepFolder(tmp_path_factory.mktemp("sweep"))
    sweep_here(ToyTask(HOSTILE), folder.path, num_samples=12, algorithms=["plain", "other"])
    write_report(folder.ranking(print), folder.tables)
    return folder


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def by_seed(values, variant=""):
    return {(seed, variant): value for seed, value in enumerate(values)}


def test_an_interval_is_students():
    values = [1.0, 1.2, 0.9, 1.5, 1.1]
    found = estimate(by_seed(values), [""], 5)
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_one_seed_gives_no_interval_and_a_zero_gives_a_dash():
    assert parts(estimate(by_seed([2.0]), [""], 1)) == ["2.0000"]
    assert parts(estimate(by_seed([2.0]), [""], 5)) == ["2.0000", "(n = 1)"]
    assert parts(estimate(ratios(by_seed([1, 1]), by_seed([0.5, 0.0])), [""], 2)) == ["–"]


def test_motifs_are_averaged_within_a_seed():
    values = by_seed([1.0, 3.0, 9.0], "a") | by_seed([3.0, 1.0], "b")
    assert estimate(values, ["a", "b"], 3) == Estimate(2, 2, 2, seeds=2)


def test_the_league_pairs_seeds(folder):
    ranking = folder.ranking(print)
    plain, other = (
        [
            run.metrics["loss"]
            for run in ranking.evaluation_runs(Cell({"size": 1, "algorithm": name}))
        ]
        for name in ("plain", "other")
    )
    row = rows(folder.tables / "league.csv")[1]
    found = float(row["loss_less_plain_lo"]), float(row["loss_less_plain_hi"])
    assert found == pytest.approx(stats.ttest_rel(other, plain).confidence_interval())


def test_search_runs_never_enter_the_results(folder):
    ranking = folder.ranking(print)
    spoiled = [
        replace(x, metrics=x.metrics | {"base": 1e9}) if x.setting.phase == "search" else x
        for x in ranking.runs()
    ]
    assert Results(Ranking(ranking.plan, spoiled)).ratios() == Results(ranking).ratios()


def test_the_same_records_give_the_same_bytes(folder, tmp_path):
    ranking = folder.ranking(print)
    write_report(Ranking(ranking.plan, reversed(ranking.runs())), tmp_path)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {
        x.name: x.read_bytes() for x in folder.tables.iterdir()
    }


@pytest.mark.parametrize("runs", [0, 5, 15])
def test_an_unfinished_sweep_is_marked_in_every_format(gamrl, tmp_path, runs):
    sweep_here(ToyTask(), tmp_path, num_samples=6, stop_after=runs)
    assert f"partial: {runs} of 16 runs" in gamrl("tables", tmp_path)[1]
    for name in ("ratios.csv", "ratios.md", "ratios.tex", "report.html"):
        assert "partial" in (tmp_path / "tables" / name).read_text()


def test_users_text_stays_text(folder, gamrl):
    page = (folder.tables / "report.html").read_text()
    assert "<script>" not in page and HOSTILE in html.unescape(page) and "http" not in page
    markdown = MarkdownIt().enable("table").render((folder.tables / "example_1.md").read_text())
    assert f"<td>{html.escape(HOSTILE)}</td>" in markdown
    assert rows(folder.tables / "example_1.csv") == [{"text": "'" + HOSTILE}]
    assert HOSTILE in gamrl("tables", folder.path, "--all")[1]
    latex = as_latex(Table("t", "T", {"a": "a"}, [[r"50% $x_1$ & \y"]]))
    assert r"50\% \$x\_1\$ \& \textbackslash{}y \\" in latex
