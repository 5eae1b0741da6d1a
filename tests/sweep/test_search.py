"""No setting runs twice, cells learn from each other, and weak runs stop early."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.layout import Objective
from gamrl_ray.sweep.neighbours import neighbours_of
from gamrl_ray.sweep.pruning import Peers
from tests.support.toy import ToyTask, outcomes, sweep_here

TASK = ToyTask()


def ranking_of(folder):
    return SweepFolder(folder).ranking(print)


@pytest.mark.parametrize("sampler", ["tpe", "random", "qmc", "gp"])
def test_a_finite_space_is_tried_once_and_then_the_search_ends(tmp_path, sampler):
    rates = [0.001, 0.003, 0.007, 0.01, 0.02, 0.03]
    settings = {"sampler": sampler, "search": {"lr": rates}, "sizes": [1], "search_batch": 1}
    ran = sweep_here(TASK, tmp_path, num_samples=4, **settings)
    ran += sweep_here(TASK, tmp_path, num_samples=50)
    assert sorted(x.params["lr"] for x in ran if x.phase == "search") == rates
    assert sweep_here(TASK, tmp_path, num_samples=80) == []
    ran = sweep_here(TASK, tmp_path, search={"lr": [*rates, 0.005]})
    assert [x.params["lr"] for x in ran if x.phase == "search"] == [0.005]


def test_no_setting_repeats_where_neighbours_pass_their_best_around(tmp_path):
    ran = sweep_here(TASK, tmp_path, num_samples=80, sizes=range(1, 5))
    counts = Counter((x.size, x.params["lr"]) for x in ran if x.phase == "search")
    assert list(counts.values()) == [1] * 80
    assert len({lr for _, lr in counts}) < 77


def test_an_added_cell_tries_its_nearest_neighbours_winner_first(tmp_path):
    sweep_here(TASK, tmp_path, num_samples=8, sizes=[1, 100])
    ranking = ranking_of(tmp_path)
    far, near = (ranking.winner(cell).params for cell in ranking.plan.cells)
    ran = sweep_here(TASK, tmp_path, sizes=[90])
    assert far != near and [x.params for x in ran if x.proposal == 1] == [near]


def test_neighbours_share_the_algorithm_and_are_nearest_first():
    cells = [
        Cell({"size": size, "algorithm": algorithm, "policy": policy})
        for size in (100, 200, 5000)
        for algorithm in "ab"
        for policy in "xy"
    ]
    assert [*neighbours_of(cells[0], cells, {})] == [
        *("200/a/policy=x", "100/a/policy=y", "200/a/policy=y")
    ]
    assert next(iter(neighbours_of(cells[0], cells, {cells[9]: 7}).items())) == (str(cells[9]), 7)


def test_cells_that_learn_from_each_other_find_better_settings(tmp_path):
    def distance(folder):
        ranking = ranking_of(folder)
        winners = map(ranking.winner, ranking.plan.cells)
        return sum(abs(math.log(each.params["lr"] / 0.007)) for each in winners)

    settings = {"search": {"lr": "1e-6..0.03"}, "eval_seeds": 1, "search_batch": 1}
    sweep_here(TASK, tmp_path / "all", num_samples=36, sizes=range(1, 7), **settings)
    for size in range(1, 7):
        sweep_here(TASK, tmp_path / str(size), num_samples=6, sizes=[size], **settings)
    assert distance(tmp_path / "all") < sum(distance(tmp_path / str(n)) for n in range(1, 7)) / 2


@pytest.mark.parametrize("batch", [1, 3])
def test_what_neighbours_teach_depends_on_neither_order_nor_interruptions(tmp_path, batch):
    for settings in ({"num_samples": 28, "sizes": range(1, 5)}, {"sizes": [9, 10]}):
        settings |= {"search_batch": batch, "eval_seeds": 1}
        sweep_here(TASK, tmp_path / "calm", **settings)
        for n in range(5):
            sweep_here(TASK, tmp_path / "rough", 6, n, stop_after=7, **settings)
    assert outcomes(tmp_path / "calm") == outcomes(tmp_path / "rough")


@pytest.mark.parametrize("minimise", [True, False])
def test_a_run_is_pruned_when_it_learns_at_under_half_its_peers_pace(minimise):
    objective = Objective("", "x", minimise)
    peers = Peers(objective, (tuple(1 / n for n in range(1, 9)),))

    def is_pruned(pace, reports):
        curve = [{"x": objective.sign / (pace * n)} for n in range(1, reports + 1)]
        return peers.are_ahead_of(curve)

    assert is_pruned(0.4, 6) and not is_pruned(0.6, 6)
    assert not is_pruned(0.01, 1) and not is_pruned(0.4, 30)


def test_a_stored_search_that_repeated_itself_keeps_all_its_trials(tmp_path):
    sweep_here(TASK, tmp_path, search={"lr": [0.01, 0.02]}, sizes=[1])
    plan = (folder := SweepFolder(tmp_path)).read_plan()
    folder.write_plan(replace(plan, budgets=dict.fromkeys(plan.cells, 5)))
    sweep_here(TASK, tmp_path)
    assert ranking_of(tmp_path).finished(*plan.cells) == list(range(5))
