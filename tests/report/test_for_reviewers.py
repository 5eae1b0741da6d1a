"""What a reader who has only the report needs."""

import html
import math
import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from gamrl_ray import MotifTask
from gamrl_ray.report.figures import on_one_grid
from gamrl_ray.report.publish import write_report
from gamrl_ray.report.statistics import estimate, holm, p_value
from gamrl_ray.results.folder import SweepFolder
from tests.report.test_tables import HOSTILE, by_seed, rows
from tests.support.toy import ToyTask, sweep_here

pytestmark = pytest.mark.xdist_group("reviewers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, task = SweepFolder(tmp_path_factory.mktemp("sweep")), MotifTask("smoke", "101101", 12)
    names = ["dpg_off", "reinforce", "log_variance"]
    sweep_here(task, folder.path, sizes=[50], num_samples=3, eval_seeds=2, algorithms=names)
    write_report(folder.ranking(print), folder.tables)
    return folder


def test_the_page_opens_with_its_findings_and_defines_its_symbols(folder):
    page = html.unescape((folder.tables / "report.html").read_text())
    opening, first, *sections = page.split("<h2")
    best = min(rows(folder.tables / "league.csv"), key=lambda x: float(x["ce_policy_over_entropy"]))
    assert f"(lower is better) is {float(best['ce_policy_over_entropy']):.4f}" in opening
    assert "trains dpg_off, reinforce and log_variance" in opening and "Holm" in opening
    assert "log_variance" in first and "<th>CE dpg / distill" not in page
    assert "ce_dpg_over_distill" in rows(folder.tables / "ratios.csv")[0]
    symbols = {
        "π": "π:",
        "λ": "λ:",
        "|D|": "|D| its",
        "GAM": "As a GAM",
        "d0": "m and d0",
        "KL": "KL(a",
    }
    for section in [first, *sections]:
        text = re.sub(r"src=\S+", "", section)
        assert all(mark in text for symbol, mark in symbols.items() if symbol in text), text[:40]
    assert page.count("<img") == page.count("<figcaption>") > 3
    motif = rows(folder.tables / "example_2.csv")[0]
    assert float(motif["share of π with the pattern"]) == pytest.approx(1 - float(motif["π"]))


def test_an_interval_keeps_to_its_range_and_to_its_coverage(folder):
    found = estimate(by_seed([0.33, 0.5]), [""], 2, (0, 1))
    assert (found.low, found.high) == (0, 1)
    draws = np.random.default_rng(0).beta(6, 3, (4000, 3)).tolist()
    intervals = [estimate(by_seed(each), [""], 3, (0, 1)) for each in draws]
    assert sum(x.low <= 2 / 3 <= x.high for x in intervals) / 4000 == pytest.approx(0.95, abs=0.015)
    assert sum(x.high == 1 for x in intervals) > 1000
    for row in rows(folder.tables / "league.csv"):
        assert 0 <= float(row["freq_policy_lo"]) <= float(row["freq_policy_hi"]) <= 1
        assert float(row["kl_lo"]) >= 0


def test_a_claim_is_corrected_for_the_number_of_comparisons():
    values = [0.3, 0.1, 0.25, -0.02]
    assert p_value(by_seed(values), [""]) == pytest.approx(stats.ttest_1samp(values, 0).pvalue)
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_a_curve_that_has_ended_keeps_its_last_value():
    grid, held = on_one_grid([np.array([[0, 2], [4, 2]]), np.array([[0, 1, 3], [4, 1, 0]])])
    assert grid.tolist() == [0, 1, 2, 3] and held.tolist() == [[4, 3, 2, 2], [4, 1, 0.5, 0]]


def test_latex_has_labels_minus_signs_the_best_in_bold_and_an_sd(folder, gamrl, tmp_path):
    text, table = (folder.tables / "league.tex").read_text(), rows(folder.tables / "league.csv")
    assert r"\label{tab:league}" in text and "$-$" in text and not re.search(r"[ \[{]\{-\}\d", text)
    assert rf"\textbf{{\boldmath {min(float(x['kl']) for x in table):.4f}}}" in text
    gamrl("tables", folder.path, "--sd", "--out", tmp_path)
    runs = [
        x
        for x in rows(tmp_path / "runs.csv")
        if (x["role"], x["algorithm"]) == ("winner", "reinforce")
    ]
    sd = abs(float(runs[0]["kl"]) - float(runs[1]["kl"])) / math.sqrt(2)
    assert rf"$\pm$ {sd:.4f}" in (tmp_path / "league.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX, which .ci/run installs")
def test_every_table_compiles_and_fits_its_page(folder, tmp_path):
    names = ["plain", "other", "third"]
    sweep_here(
        ToyTask(HOSTILE),
        tmp_path,
        sizes=range(1, 11),
        num_samples=30,
        eval_seeds=2,
        algorithms=names,
    )
    write_report(SweepFolder(tmp_path).ranking(print), tmp_path / "toy")
    tables = [*folder.tables.glob("*.tex"), *tmp_path.glob("toy/*.tex")]
    body = "\n\\clearpage\n".join(path.read_text() for path in tables)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and not re.search("Overfull|too large", done.stdout), done.stdout
