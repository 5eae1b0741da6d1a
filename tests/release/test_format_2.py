"""Files that commit 813251d wrote. Neither they nor the values expected of them ever change."""

import csv
import shutil
from pathlib import Path

import pytest

from gamrl_ray import MotifTask, load_run
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.storage import Bundle
from tests.support.toy import sweep_here

STORED = Path(__file__).parent / "format_2"


@pytest.fixture
def copy(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    # The run names its pretrained model by an absolute path.
    bundle = Bundle.read(folder / "lm/model.safetensors")
    for snapshot in bundle.info["snapshots"].values():
        snapshot["name"] = str(folder / "model")
    bundle.write(folder / "lm/model.safetensors")
    return folder


def numbers(path):
    (row,) = csv.DictReader(path.read_text().splitlines())
    return {name: float(value) for name, value in row.items() if value}


@pytest.mark.parametrize(
    ("name", "scores", "holds"),
    [
        ("data", {"1007": -7.589322, "4321": -9.584224}, str.isdigit),
        ("sweep", {"10110000": -5.040925, "0101": -11.627158}, lambda text: "1011" in text),
        ("table", {"AC": -2.476491, "GGC": -0.478844}, {"AC", "AG", "CG", "GGC"}.__contains__),
        ("lm", {"ab": -3.288356, " ab c": -3.341522}, lambda text: "ab" in text),
    ],
)
def test_a_model_scores_as_it_did_and_samples_its_target(copy, name, scores, holds):
    run = load_run(copy / name)
    assert run.score(list(scores)) == pytest.approx(list(scores.values()), abs=1e-4)
    assert sum(map(holds, run.sample(100, "target"))) >= 95


def test_a_data_run_still_knows_its_file(copy):
    known = (copy / "numbers.txt").read_text().split()
    assert load_run(copy / "data").file_sequences() == sorted(known)


def test_a_sweep_gives_its_tables_and_its_winner_and_carries_on(copy, gamrl, tmp_path):
    sweep = copy / "sweep"
    assert "3 of 3 runs have ended" in gamrl("status", sweep)[1] and gamrl("tables", sweep)[0] == 0
    assert numbers(sweep / "tables/ratios.csv") == pytest.approx(numbers(copy / "ratios.csv"))
    assert gamrl("train", "--from", sweep, "--out", tmp_path / "again")[0] == 0
    assert load_run(tmp_path / "again").record.run_id == load_run(sweep).record.run_id

    before = {path: path.read_bytes() for path in sweep.glob("records/*")}
    ran = sweep_here(MotifTask("smoke", "1011", length=8), sweep, num_samples=3, eval_seeds=2)
    ranking = SweepFolder(sweep).ranking(print)
    assert [record.status for record in ranking.runs()] == ["ok"] * 5
    assert [each.proposal for each in ran if each.phase == "search"] == [2]
    assert "carried on by a later release" in ranking.plan.layout.notes[-1]
    assert before == {path: path.read_bytes() for path in before}
