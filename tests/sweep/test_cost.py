"""A dry run, on a task whose clock is made up."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import pytest

from gamrl_ray import UserError
from gamrl_ray.sweep import jobs
from gamrl_ray.sweep.driver import estimated
from gamrl_ray.sweep.settings import SweepSettings
from tests.support.toy import InProcessWorkers, ToyTask, sweep_here

TASK = ToyTask()


@pytest.fixture(autouse=True)
def made_up_clock(monkeypatch):
    """A run takes an hour for each unit of size, and a preparation ten hours."""

    def timed(experiment, setting, *others):
        record, model = run_setting(experiment, setting, *others)
        seconds = {"seconds": 3600.0 * setting.size, "provenance": {"prepare_seconds": 36000.0}}
        return replace(record, **seconds), model

    run_setting = jobs.run_setting
    monkeypatch.setattr(jobs, "run_setting", timed)


def dry_run(out, workers=None, **settings):
    workers = workers or InProcessWorkers()
    return estimated(TASK, SweepSettings(out=out, **settings), workers, 180, print), workers.done


def test_a_probe_gives_the_cost_and_leaves_nothing(tmp_path):
    cost, ran = dry_run(tmp_path / "new", num_samples=50, sizes=[1, 2, 4, 8, 16], eval_seeds=3)
    assert (cost.cells, cost.trials, cost.runs, cost.runs_left) == (5, 50, 65, 65)
    # Sizes 2 and 8 lie halfway between the probed ones.
    assert cost.core_hours == pytest.approx(13 * (1 + 2.5 + 4 + 10 + 16) + 5 * 4 * 10)
    assert sorted(x.size for x in ran) == [1, 1, 4, 4, 16, 16]
    assert not [*tmp_path.iterdir()]


def test_earlier_records_replace_the_probe_and_only_what_is_left_counts(tmp_path):
    sweep_here(TASK, tmp_path, num_samples=4, eval_seeds=2)
    before = {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}
    assert "all of which have ended" in str(dry_run(tmp_path)[0])
    cost, ran = dry_run(tmp_path, eval_seeds=3)
    assert (cost.runs_left, cost.core_hours, ran) == (2, pytest.approx(1 + 2 + 2 * 10), [])
    assert before == {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}


@dataclass
class ManyWorkers(InProcessWorkers):
    def started(self, *arguments):
        self.experiment = arguments[0]
        return nullcontext(1000)


def test_no_cluster_is_quicker_than_the_runs_that_must_follow_one_another(tmp_path):
    cost, _ = dry_run(tmp_path, ManyWorkers(), num_samples=12, sizes=[2], search_batch=4)
    assert cost.wall_hours == pytest.approx(10 + 3 * 2 + 10 + 2)


def test_a_probe_that_fails_says_why(tmp_path):
    with pytest.raises(UserError, match="1/plain failed: RuntimeError: as ordered"):
        dry_run(tmp_path, InProcessWorkers(fails=bool), sizes=[1])
