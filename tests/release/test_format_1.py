"""Files that commit 467dc09 wrote. Neither they nor the values expected of them ever change."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from gamrl_ray import MotifTask, UserError, load_run, run_sweep
from gamrl_ray.storage import FORMAT, Bundle

STORED = Path(__file__).parent / "format_1"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def numbers(path):
    (row,) = csv.DictReader(path.read_text().splitlines())
    return {name: float(value) for name, value in row.items()}


def test_a_sweep_gives_the_tables_that_it_gave(copy, gamrl):
    assert "8 of 8 runs have ended" in gamrl("status", copy / "sweep")[1]
    assert gamrl("tables", copy / "sweep")[0] == 0
    # The release let the interval of a positive ratio go below 0.
    corrected = {name: max(value, 0) for name, value in numbers(copy / "ratios.csv").items()}
    assert numbers(copy / "sweep/tables/ratios.csv") == pytest.approx(corrected)


def test_carrying_it_on_is_refused_with_advice_and_changes_nothing(copy):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match="choose another --out"):
        run_sweep(MotifTask("smoke", "1011", length=8), out=copy / "sweep", num_samples=6)
    assert before == {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "scores"), [("run", [-7.955163, -11.862186]), ("sweep", [-5.040925, -11.627158])]
)
def test_models_score_as_they_did_and_can_be_sampled(name, scores):
    run = load_run(STORED / name)
    assert run.score(["10110000", "0101"]) == pytest.approx(scores, abs=1e-4)
    share = sum("1011" in text for text in run.sample(5000, "policy")) / 5000
    assert share == pytest.approx(run.metrics["freq_policy"], abs=0.04)
    assert sum("1011" in text for text in run.quasi_rejection(100, beta=5).sequences) >= 99


def test_a_winner_runs_again(gamrl, tmp_path):
    assert gamrl("train", "--from", STORED / "sweep", "--out", tmp_path)[0] == 0
    assert load_run(tmp_path).record.run_id == load_run(STORED / "sweep").record.run_id


def test_the_reward_tasks_runs_open():
    (output,) = load_run(STORED / "translator").translate(["two hundred red pens in box 4"])
    assert output.startswith("deux mille deux cent trois cent")
    assert load_run(STORED / "mdp").metrics["optimal_gain"] == pytest.approx(668.80733945)


@pytest.mark.parametrize(
    ("command", "pattern"),
    [("tables", "sweep/sweep.json"), ("status", "sweep/records/*"), ("sample", "run/result.json")],
)
def test_a_newer_format_is_refused(copy, gamrl, command, pattern):
    path = next(copy.glob(pattern))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT + 1}))
    status, _, message = gamrl(command, copy / pattern.partition("/")[0])
    assert status == 2 and message.endswith("upgrade gamrl-ray\n") and message.count("\n") == 1


def test_a_newer_model_is_refused(copy, gamrl):
    Bundle({"format": FORMAT + 1}).write(copy / "run/model.safetensors")
    assert "upgrade gamrl-ray" in gamrl("sample", copy / "run")[2]
