"""Searching on another figure, and on several."""

import csv
import math
from dataclasses import dataclass, replace

import optuna
import pytest

from gamrl_ray import MotifTask, UserError
from gamrl_ray.report.publish import write_report
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.layout import Objective, Quantity
from gamrl_ray.sweep.config import sweep_settings
from gamrl_ray.sweep.objectives import chosen_objectives
from gamrl_ray.sweep.result import SweepResult
from tests.support.toy import ToyTask, outcomes, sweep_here


@dataclass(frozen=True)
class TradingTask(ToyTask):
    """Its speed is the learning rate, so the front is every rate from the loss's best upwards."""

    def layout(self):
        usual = super().layout()
        return replace(usual, league=[*usual.league, Quantity("speed", "speed")])

    def run(self, prepared, replicate, algorithm, report, device):
        outcome = super().run(prepared, replicate, algorithm, report, device)
        outcome.metrics["speed"] = algorithm.lr
        return outcome


TASK, BOTH = TradingTask(), {"objective": "loss,max:speed", "sizes": [1], "num_samples": 14}


def test_the_front_is_optunas_and_the_report_shows_it(tmp_path):
    ran = sweep_here(TASK, tmp_path, **BOTH)
    rates = [x.params["lr"] for x in ran if x.phase == "search" and x.params["lr"] <= 0.04]
    best = min(rates, key=lambda lr: abs(math.log(lr / 0.007)))
    expected = sorted(lr for lr in rates if lr >= best)
    assert 1 < len(expected) < len(rates)
    assert {x.params["lr"] for x in ran if x.phase == "eval"} == {best}
    assert "pruned" not in {status for _, status, *_ in outcomes(tmp_path).values()}

    study = SweepResult(tmp_path, [], []).studies["1/plain"]
    assert study.directions[1] == optuna.study.StudyDirection.MAXIMIZE
    assert sorted(trial.values[1] for trial in study.best_trials) == expected

    write_report(SweepFolder(tmp_path).ranking(print), tmp_path / "tables")
    rows = csv.DictReader((tmp_path / "tables/front.csv").read_text().splitlines())
    assert [float(row["speed"]) for row in rows] == pytest.approx(expected)
    assert (tmp_path / "tables/front.png").exists()


def test_objectives_are_kept_by_the_folder_and_its_config(tmp_path):
    sweep_here(TASK, tmp_path / "calm", **BOTH)
    sweep_here(TASK, tmp_path / "rough", 4, stop_after=9, **BOTH)
    sweep_here(TASK, tmp_path / "rough")
    sweep_here(TASK, tmp_path / "again", **sweep_settings(tmp_path / "calm/config.yaml", TASK, {}))
    assert (
        outcomes(tmp_path / "calm") == outcomes(tmp_path / "rough") == outcomes(tmp_path / "again")
    )
    with pytest.raises(UserError, match="changed from min:loss,max:speed to min:loss,"):
        sweep_here(TASK, tmp_path / "calm", objective="loss")


@pytest.mark.parametrize(("direction", "choose"), [("min", min), ("max", max)])
def test_one_other_objective_chooses_the_winner(tmp_path, direction, choose):
    ran = sweep_here(TASK, tmp_path, objective=f"{direction}:speed", sizes=[1], num_samples=6)
    rates = [x.params["lr"] for x in ran if x.phase == "search" and x.params["lr"] <= 0.04]
    assert {x.params["lr"] for x in ran if x.phase == "eval"} == {choose(rates)}


def test_cpu_seconds_are_measured_and_can_be_searched_on(tmp_path):
    sweep_here(TASK, tmp_path, objective="cpu_seconds", sizes=[1], num_samples=4)
    ranking = SweepFolder(tmp_path).ranking(print)
    spent = [x.cpu_seconds for x in ranking.search_runs(*ranking.plan.cells) if x.status == "ok"]
    assert ranking.winner(*ranking.plan.cells).score == min(spent) > 0


def test_known_figures_have_their_own_direction():
    assert chosen_objectives(["kl", "energy_evaluations"], MotifTask().layout()) == [
        Objective("KL(p‖π)", "kl", True),
        Objective("energy evaluations", "energy_evaluations", True),
    ]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("ce_policy", "rests on test data"),
        ("kl,cpu_second", "did you mean cpu_seconds"),
        ("swaps", "say min:swaps or max:swaps"),
        ("kl,min:kl", "twice"),
    ],
)
def test_a_wrong_objective_is_refused(asked, message):
    with pytest.raises(UserError, match=message):
        chosen_objectives([asked], MotifTask().layout())
