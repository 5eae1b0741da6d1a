"""--search, --fix, the samplers, and what follows a search."""

import csv
import math
from collections import Counter

import pytest
from scipy.stats import ttest_1samp

from gamrl_ray import EnergyTask, LogRange, MotifTask, UserError
from gamrl_ray.options import Choice, Range
from gamrl_ray.report.result_tables import Results
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.sweep.config import parse_config, read_config, write_config
from gamrl_ray.sweep.planning import make_plan
from gamrl_ray.sweep.settings import SweepSettings
from tests.support.enumeration import BITS
from tests.support.toy import ToyTask, outcomes, sweep_here

MOTIF = MotifTask("smoke", "101", length=6, max_updates=2)
ONE = {"sizes": [1], "eval_seeds": 2}
SMALL = {"sizes": [20], "eval_seeds": 1}


def spaces(task=MOTIF, **settings):
    return make_plan(Experiment(task), SweepSettings(**settings), None, print)[0].spaces


def trials(folder):
    return [
        x.setting for x in SweepFolder(folder).ranking(print).runs() if x.setting.phase == "search"
    ]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_settings_apply_to_the_algorithms_that_have_them_or_to_the_one_named():
    search = ["lr=1e-4..1e-2", "batch-size=32,64", "target_ess=100..900"]
    found = spaces(search=search, fix=["swap_interval=2", "distill.lr=0.5"])
    assert found["distill"].dimensions == {
        "batch_size": Choice((32, 64)),
        "target_ess": Range(100, 900, True),
    }
    assert found["dpg_off"].dimensions["lr"] == Range(1e-4, 1e-2)
    assert (found["distill"].defaults["lr"], found["dpg_off"].defaults["swap_interval"]) == (0.5, 2)
    assert found == spaces(
        search={"lr": LogRange(1e-4, 1e-2), "batch_size": [32, 64], "target_ess": "100..900"},
        fix={"swap_interval": 2, "distill.lr": 0.5},
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "--search rate=1..2",
            "there are lr, kept_samples, automata, max_updates",
        ),
        ("--search lr=1e-2..1e-4", "LOW..HIGH"),
        ("--search lr=0..1", "must be a positive number"),
        ("--search lr=a..b", "not a number; a range is"),
        ("--search lr", "not NAME=VALUE"),
        ("--search batch_size=1.5,2", "not a whole number"),
        ("--search swap_test=kl,often", "none of kl, validation, always, never"),
        ("--search dpg_on.lr=1..2", "has no dpg_on, but distill, dpg_off"),
        ("--search distill.swap_test=kl,never", "unknown setting"),
        ("--fix lr=1..2", "use --search"),
        ("--fix lr=1 --search lr=1..2", "contradicts"),
        ("--preset scarce --search hidden=8,16", "only where the objective is validation CE"),
        ("--preset scarce --fix distill.hidden=8", "changes the prior"),
    ],
)
def test_a_bad_space_gets_one_line(gamrl, tmp_path, arguments, message):
    status, _, messages = gamrl("sweep", "motif", *arguments.split(), "--out", tmp_path / "x")
    assert (status, messages.count("\n")) == (2, 1) and message in messages
    assert not (tmp_path / "x").exists()


def test_a_setting_that_the_task_cannot_take_is_refused():
    with pytest.raises(UserError, match="needs data"):
        spaces(EnergyTask(BITS, lambda batch: batch.lengths, 3), search=["swap_test=kl,validation"])


def test_a_setting_without_effect_is_not_searched(tmp_path):
    assert set(spaces(fix=["swap_test=never"])["dpg_off"].dimensions) == {"lr"}
    assert set(spaces(fix=["swap_test=always"])["dpg_off"].dimensions) == {"lr", "swap_interval"}
    ran = sweep_here(MOTIF, tmp_path, num_samples=12, algorithms=["dpg_off"], **SMALL)
    margins = {x.params["swap_margin"] for x in ran if x.params["swap_test"] in ("always", "never")}
    assert margins == {0} and len({x.params["swap_margin"] for x in ran}) > 1


@pytest.mark.parametrize("sampler", ["tpe", "random", "qmc", "grid"])
def test_each_sampler_stays_in_range_and_depends_on_neither_order_nor_interruptions(
    tmp_path, sampler
):
    settings = ONE | {
        "search": ["lr=1e-4..1e-2", "name=a,b,c"],
        "sampler": sampler,
        "num_samples": 14,
    }
    sweep_here(ToyTask(), tmp_path / "calm", **settings)
    for n in range(6):
        sweep_here(ToyTask(), tmp_path / "rough", 5, n, stop_after=3, **settings)
    assert outcomes(tmp_path / "calm") == outcomes(tmp_path / "rough")
    tried = [(x.params["lr"], x.params["name"]) for x in trials(tmp_path / "calm")]
    assert len(set(tried)) == 14 and all(1e-4 <= lr <= 1e-2 for lr, _ in tried)
    assert sampler == "tpe" or sum(lr < 1.1e-3 for lr, _ in tried) >= 4, "a log scale"
    sweep_here(ToyTask(), tmp_path / "other", **settings, search_seed=1)
    assert trials(tmp_path / "other") != trials(tmp_path / "calm")


def test_a_grid_runs_each_point_once_and_only_the_new_ones_when_widened(tmp_path):
    ran = sweep_here(ToyTask(), tmp_path, search=["lr=0.001,0.005"], sampler="grid", **ONE)
    assert sorted(x.params["lr"] for x in ran if x.phase == "search") == [0.001, 0.005]
    ran = sweep_here(ToyTask(), tmp_path, search=["lr=0.005,0.007,0.009"])
    assert sorted(x.params["lr"] for x in ran if x.phase == "search") == [0.007, 0.009]
    assert sorted(x.params["lr"] for x in trials(tmp_path)) == [0.005, 0.007, 0.009]


@pytest.mark.parametrize("seed", range(6))
def test_a_grid_that_is_narrowed_and_widened_again_has_each_point_once(tmp_path, seed):
    for values in ("0.1,0.2,0.3", "0.1,0.3", "0.2,0.4", "0.1,0.2,0.3"):
        settings = ONE | {"search": [f"lr={values}"], "sampler": "grid", "search_seed": seed}
        sweep_here(ToyTask(), tmp_path, **settings)
        assert ",".join(sorted(str(x.params["lr"]) for x in trials(tmp_path))) == values


def test_a_budget_that_was_cut_to_one_trial_comes_back(tmp_path):
    sweep_here(ToyTask(), tmp_path, fix=["lr=0.01"], num_samples=6, **ONE)
    sweep_here(ToyTask(), tmp_path, search=["lr=1e-3..1e-1"])
    assert len(trials(tmp_path)) == 6


def test_a_config_keeps_an_option_that_was_emptied(tmp_path):
    task, path = MotifTask("smoke", feature=()), tmp_path / "config.yaml"
    write_config(path, task, make_plan(Experiment(task), SweepSettings(), None, print)[0])
    assert parse_config({"feature": read_config(path)["feature"]}, path, MotifTask) == {
        "feature": ()
    }


def test_with_everything_fixed_there_is_one_trial(tmp_path):
    ran = sweep_here(ToyTask(), tmp_path, fix=["lr=0.01"], **ONE)
    assert [(x.phase, x.params["lr"]) for x in ran] == [("search", 0.01), *[("eval", 0.01)] * 2]


def test_a_changed_space_keeps_what_still_applies(tmp_path):
    sweep_here(ToyTask(), tmp_path, num_samples=12, sampler="random", **ONE)
    before, stored = trials(tmp_path), set(outcomes(tmp_path))
    assert sweep_here(ToyTask(), tmp_path, search=["lr=1e-5..1"]) == []
    ran = sweep_here(ToyTask(), tmp_path, search=["lr=0.001..0.01"])
    inside = [x for x in before if x.params["lr"] <= 0.01]
    assert 0 < len(inside) < 12 and sum(x.phase == "search" for x in ran) == 12 - len(inside)
    assert all(x in trials(tmp_path) for x in inside) and stored <= set(outcomes(tmp_path))
    assert max(x.params["lr"] for x in trials(tmp_path)) <= 0.01


def test_schedule_settings_take_effect_share_one_prior_and_are_columns(tmp_path, gamrl):
    settings = SMALL | {"algorithms": ["dpg_on"]}
    sweep_here(MOTIF, tmp_path, num_samples=1, **settings)
    ran = sweep_here(MOTIF, tmp_path, num_samples=6, search=["batch_size=8,16,64"])
    assert sum(x.phase == "search" for x in ran) == 5 and len(list(tmp_path.glob("cache/*"))) == 2
    gamrl("tables", tmp_path)
    runs = rows(tmp_path / "tables/runs.csv")
    assert len({x["batch_size"] for x in runs}) > 1
    assert all(int(x["energy_evaluations"]) == 2 * int(x["batch_size"]) for x in runs)
    assert (tmp_path / "tables/slice_batch_size.png").exists()


def test_an_algorithm_with_its_own_prior_is_compared_with_that_prior(tmp_path):
    sweep_here(MOTIF, tmp_path, num_samples=2, fix=["distill.hidden=4"], **SMALL)
    assert len(list(tmp_path.glob("cache/*"))) == 4
    ranking = SweepFolder(tmp_path).ranking(print)
    distill, dpg = (ranking.evaluation_runs(cell)[0].metrics for cell in ranking.plan.budgets)
    assert distill["ce_prior"] != dpg["ce_prior"]
    results = Results(ranking)
    assert results.ratios().rows[0][3].mean == dpg["ce_policy"] / dpg["ce_prior"]
    panel = results.panel(ranking.plan.layout.panels[0])
    shown = dict(zip(panel.columns.values(), panel.rows[0], strict=True))
    assert (shown["r (distill)"].mean, shown["r (dpg_off)"].mean) == (
        distill["ce_prior"],
        dpg["ce_prior"],
    )


class Lucky(ToyTask):
    """On the first tuning seed alone, the lowest learning rate looks best."""

    def run(self, prepared, replicate, algorithm, report, device):
        outcome = super().run(prepared, replicate, algorithm, report, device)
        outcome.metrics["loss"] -= 2 * (replicate.seed == 1000 and algorithm.lr == 0.003)
        return outcome


def test_finalists_run_on_more_seeds_and_a_lucky_trial_loses(tmp_path):
    settings = ONE | {"search": ["lr=0.003,0.007,0.03"], "sampler": "grid"}
    ran = sweep_here(Lucky(), tmp_path, **settings)
    assert {x.params["lr"] for x in ran if x.phase == "eval"} == {0.003}
    ran = sweep_here(Lucky(), tmp_path, finalists=2, finalist_seeds=4)
    assert Counter((x.phase, x.params["lr"]) for x in ran) == {
        ("search", 0.003): 4,
        ("search", 0.007): 4,
        ("eval", 0.007): 2,
    }
    assert {x.seed for x in ran if x.phase == "search"} == {1001, 1002, 1003, 1004}
    ranking = SweepFolder(tmp_path).ranking(print)
    assert len(ranking.runs()) == ranking.planned_runs() == 3 + 8 + 2


def test_the_default_is_evaluated_beside_the_winner_with_the_paired_gain(tmp_path, gamrl):
    sweep_here(ToyTask(), tmp_path, num_samples=8, eval_default=True, **ONE)
    output = gamrl("tables", tmp_path)[1]
    assert "Did tuning help?" in output and "partial" not in output
    ranking = SweepFolder(tmp_path).ranking(print)
    runs, best = (
        ranking.evaluation_runs(Cell({"size": 1, "algorithm": "plain"})),
        ranking.winner(Cell({"size": 1, "algorithm": "plain"})),
    )
    gain = math.log(best.params["lr"] / 0.007) ** 2 - math.log(0.02 / 0.007) ** 2
    (row,) = rows(tmp_path / "tables/tuning.csv")
    assert gain < 0
    assert float(row["tuned_less_default"]) == pytest.approx(
        gain * sum(x.metrics["base"] for x in runs) / 2
    )
    roles = Counter(x["role"] for x in rows(tmp_path / "tables/runs.csv"))
    assert roles == {"trial": 8, "winner": 2, "default": 2}


def test_sweeps_are_compared_on_the_seeds_that_they_share(tmp_path, gamrl):
    sweep_here(ToyTask(), tmp_path / "a", sizes=[1], eval_seeds=3, fix=["lr=0.007"])
    sweep_here(ToyTask("b"), tmp_path / "b", sizes=[1], eval_seeds=5, fix=["lr=0.02"])
    assert "label differs" in gamrl("tables", tmp_path / "a", tmp_path / "b")[1]
    bases = [x.metrics["base"] for x in SweepFolder(tmp_path / "a").ranking(print).runs()[1:]]
    row = rows(tmp_path / "a/comparison/sweeps.csv")[1]
    assert float(row["loss_less_first"]) == pytest.approx(
        math.log(0.02 / 0.007) ** 2 * sum(bases) / 3
    )
    assert row["loss_less_first_seeds"] == "3"


def test_differences_between_sweeps_are_corrected_for_their_number(tmp_path, gamrl):
    for name, lr in {"a": 0.007, "b": 0.02, "c": 0.03}.items():
        sweep_here(ToyTask(), tmp_path / name, sizes=[1], eval_seeds=3, fix=[f"lr={lr}"])
    gamrl("tables", *(tmp_path / name for name in "abc"))
    bases = [x.metrics["base"] for x in SweepFolder(tmp_path / "a").ranking(print).runs()[1:]]
    # Each difference is a multiple of the seeds' bases, so both have this p-value.
    plain = ttest_1samp(bases, 0).pvalue
    found = [
        float(x["loss_less_first_p_holm"]) for x in rows(tmp_path / "a/comparison/sweeps.csv")[1:]
    ]
    assert found == pytest.approx([2 * plain] * 2)
