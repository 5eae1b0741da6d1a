import heapq
import math
import random
from collections import Counter

import pytest

from gamrl_ray import MotifTask, UserError
from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.records import Record
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.storage import Bundle
from gamrl_ray.sweep.jobs import Failure
from gamrl_ray.sweep.planning import make_plan, sized_for
from gamrl_ray.sweep.scheduler import Scheduler
from gamrl_ray.sweep.settings import SweepSettings
from tests.support.toy import ToyTask, outcomes, sweep_here

TASK = ToyTask()


def winners(folder):
    ranking = SweepFolder(folder).ranking(print)
    return {cell.size: ranking.winner(cell).params for cell in ranking.plan.budgets}


def test_results_depend_on_neither_order_nor_interruptions(tmp_path):
    settings = {"num_samples": 30, "tuning_seeds": 2}
    calm = sweep_here(TASK, tmp_path / "calm", **settings)
    rough = []
    for n in range(12):
        rough += sweep_here(TASK, tmp_path / "rough", 7, n, stop_after=7, **settings)
    assert outcomes(tmp_path / "calm") == outcomes(tmp_path / "rough")
    assert len(rough) == len(calm) == 30 * 2 + 2 * 5


def test_the_search_starts_from_the_default_and_finds_the_optimum(tmp_path):
    ran = sweep_here(TASK, tmp_path, num_samples=41)
    assert Counter(x.size for x in ran if x.phase == "search") == {1: 21, 2: 20}
    assert {x.params["lr"] for x in ran if x.proposal == 0} == {0.02}
    assert {x.seed for x in ran if x.phase == "search"} == {1000}
    assert Counter(x.seed for x in ran if x.phase == "eval") == dict.fromkeys(range(5), 2)
    assert all(abs(math.log(x["lr"] / 0.007)) < 0.2 for x in winners(tmp_path).values())
    statuses = Counter((x.phase, status) for x, status, *_ in outcomes(tmp_path).values())
    assert statuses["search", "pruned"] and statuses["eval", "ok"] == 10


def test_a_diverged_run_never_wins(tmp_path):
    sweep_here(TASK, tmp_path, num_samples=20, sizes=range(1, 6), search_batch=4)
    assert "diverged" in {status for _, status, *_ in outcomes(tmp_path).values()}
    assert all(params["lr"] <= 0.04 for params in winners(tmp_path).values())


def test_a_larger_budget_runs_only_what_is_new(tmp_path):
    settings = {"sizes": range(1, 6)}
    sweep_here(TASK, tmp_path, num_samples=20, **settings)
    before = winners(tmp_path)
    ran = sweep_here(TASK, tmp_path, num_samples=30)
    changed = {size for size, params in winners(tmp_path).items() if params != before[size]}
    assert sum(x.phase == "search" for x in ran) == 10
    assert 0 < len(changed) < 5 and {x.size for x in ran if x.phase == "eval"} == changed
    sweep_here(TASK, tmp_path / "at once", num_samples=30, **settings)
    assert winners(tmp_path) == winners(tmp_path / "at once")


def test_new_sizes_algorithms_and_seeds_run_only_what_is_new(tmp_path):
    said = []
    sweep_here(TASK, tmp_path, num_samples=6, eval_seeds=2)
    assert sweep_here(TASK, tmp_path, num_samples=6) == []
    ran = sweep_here(TASK, tmp_path, say=said.append, sizes=[3])
    assert Counter((x.size, x.phase) for x in ran) == {(3, "search"): 3, (3, "eval"): 2}
    assert "budget of 3 trials" in said[0]
    ran = sweep_here(TASK, tmp_path, algorithms=["other"])
    assert Counter(x.algorithm for x in ran) == {"other": 15}
    assert Counter(x.seed for x in sweep_here(TASK, tmp_path, eval_seeds=3)) == {2: 6}


@pytest.mark.parametrize(
    ("task", "settings", "name"),
    [(ToyTask("new"), {}, "--label"), (TASK, {"tuning_seeds": 2}, "--tuning-seeds")],
)
def test_an_incomparable_setting_is_refused_by_name(tmp_path, task, settings, name):
    sweep_here(TASK, tmp_path, num_samples=2)
    with pytest.raises(UserError, match=f"{name} has changed"):
        sweep_here(task, tmp_path, **settings)


@pytest.mark.parametrize("content", ['{"format": 1, "run_id', "", '{"format": 1}'])
def test_a_damaged_record_is_reported_and_run_again(tmp_path, content):
    ran, said = sweep_here(TASK, tmp_path, num_samples=16), []
    before = outcomes(tmp_path)
    SweepFolder(tmp_path).record_path(ran[1].run_id(TASK.id)).write_text(content)
    for cached in tmp_path.glob("cache/*"):
        cached.write_text(content)
    assert sweep_here(TASK, tmp_path, say=said.append) == [ran[1]]
    assert "runs it again" in said[0] and outcomes(tmp_path) == before


def statuses(folder):
    return Counter(run.status for run in SweepFolder(folder).ranking(print).runs())


@pytest.mark.parametrize("tuning_seeds", [1, 2])
def test_a_retry_keeps_each_failed_runs_setting_and_replaces_its_record(tmp_path, tuning_seeds):
    sweep_here(TASK, tmp_path, fails=bool, num_samples=24, tuning_seeds=tuning_seeds)
    failed = set(outcomes(tmp_path))
    ran = sweep_here(TASK, tmp_path, retry_failed=True)
    assert {x.run_id(TASK.id) for x in ran if x.phase == "search"} == failed
    assert "failed" not in {status for _, status, *_ in outcomes(tmp_path).values()}


@pytest.mark.parametrize("tuning_seeds", [1, 2])
def test_failed_records_never_hide_a_retry_with_other_settings(tmp_path, tuning_seeds):
    settings = {"num_samples": 24, "tuning_seeds": tuning_seeds}
    sweep_here(TASK, tmp_path / "failed", fails=bool, **settings)
    sweep_here(TASK, tmp_path / "retried", **settings)
    before, best = statuses(tmp_path / "retried"), winners(tmp_path / "retried")
    kept = {path.name for path in tmp_path.glob("retried/records/*")}
    stale = [path for path in tmp_path.glob("failed/records/*") if path.name not in kept]
    for path in stale:
        path.rename(tmp_path / "retried/records" / path.name)
    assert len(stale) > 8
    assert (statuses(tmp_path / "retried"), winners(tmp_path / "retried")) == (before, best)
    assert sweep_here(TASK, tmp_path / "retried", retry_failed=True) == []


def started(task, folder, slots=1, **settings):
    plan, cells = make_plan(Experiment(task), SweepSettings(**settings), None, print)
    scheduler = Scheduler(SweepFolder(folder), plan, 2, False, print)
    scheduler.start(sized_for(plan, slots), cells)
    return scheduler


def test_a_preparation_that_always_raises_fails_its_runs_and_ends(tmp_path):
    scheduler, attempts = started(TASK, tmp_path, num_samples=6, sizes=[1]), 0
    while job := scheduler.next_job():
        scheduler.failed(job, Failure("RuntimeError"))
        attempts += 1
    assert scheduler.is_finished and attempts == 3
    assert [status for _, status, *_ in outcomes(tmp_path).values()] == ["failed"] * 6
    assert scheduler.ranking.winner(Cell({"size": 1, "algorithm": "plain"})) is None


def test_the_default_grid_keeps_64_slots_busy_and_prepares_each_prior_once(tmp_path):
    scheduler = started(MotifTask(), tmp_path, slots=64, num_samples=200)
    generator, running, now, starts, preparations = random.Random(0), [], 0.0, [], Counter()
    while not scheduler.is_finished:
        while len(running) < 64 and (job := scheduler.next_job()):
            end = now + (generator.uniform(15, 25) if job.preparation else generator.random() / 100)
            heapq.heappush(running, (end, job))
            starts += [(now, end)] * bool(job.preparation and job.setting.phase == "search")
        now, job = heapq.heappop(running)
        if not job.preparation:
            preparations[job.setting.replicate] += 1
            scheduler.done(job, None, Bundle())
        else:
            scheduler.done(job, Record(job.key, job.setting, "ok", 0, {"ce_validation": now}), None)
    last = starts[-1][0]
    assert sum(min(end, last) - start for start, end in starts) > 0.95 * 64 * last
    assert scheduler.evaluations_to_come == 0
    assert list(preparations.values()) == [1] * 30


def test_the_cell_with_the_longest_runs_goes_first(tmp_path):
    scheduler, order = started(TASK, tmp_path, slots=100, sizes=[1, 2, 3], num_samples=9), []
    while job := scheduler.next_job():
        if job.preparation:
            order.append(job.setting.size)
            seconds = {1: 10, 2: 100, 3: 1}[job.setting.size]
            scheduler.done(job, Record(job.key, job.setting, "ok", seconds, {"loss": 1}), None)
        else:
            scheduler.done(job, None, Bundle())
    assert order == [1, 2, 3] + [2] * 7 + [1] * 7 + [3] * 7
