"""The executor's own choices. Real sweeps on Ray are in test_faults.py."""

from types import SimpleNamespace

import pytest

from gamrl_ray import UserError
from gamrl_ray.sweep.on_ray import capacity
from gamrl_ray.sweep.on_ray.executor import Executor, _Queue


def actors_at_work(slots, seconds):
    """A model of Tune in which an actor takes 5 s to start, and a trial 1 s to run.

    An idle actor takes the trial that the queue chooses. If an actor was starting for that trial,
    Tune ends it. Gives the number of actors that have started after `seconds`.
    """
    trials = [SimpleNamespace(status="PENDING", starting_since=0) for _ in range(1000)]
    actors, controller = 1, SimpleNamespace(get_trials=lambda: trials)
    for now in range(seconds):
        limits = SimpleNamespace(slots=lambda: slots)
        scheduler, started = SimpleNamespace(evaluations_to_come=0), range(actors - 1)
        queue = _Queue(SimpleNamespace(capacity=limits, started=started, scheduler=scheduler))
        chosen = queue.choose_trial_to_run(controller)
        trials.pop(next(n for n, trial in enumerate(trials) if trial is chosen))
        for place, trial in enumerate(trials):
            # Tune starts actors for the oldest trials, as far as there are free slots.
            trial.starting_since = trial.starting_since if place < slots - actors else now
        ready = [trial for trial in trials[: slots - actors] if now - trial.starting_since >= 5]
        actors += len(ready)
        del trials[: len(ready)]
    return actors


@pytest.mark.parametrize("slots", [2, 3])
def test_short_trials_do_not_keep_new_actors_from_starting(slots, monkeypatch):
    assert actors_at_work(slots, 8) == slots
    monkeypatch.setattr(_Queue, "choose_trial_to_run", lambda self, tune: tune.get_trials()[0])
    assert actors_at_work(slots, 8) == 1, "as with Tune's own choice"


def test_a_request_that_no_node_can_meet_is_refused(monkeypatch):
    monkeypatch.setattr(capacity, "live_nodes", lambda: [{"CPU": 8}])
    assert capacity.Capacity(None, 0.25).slots() == 8
    with pytest.raises(UserError, match="no node that the cluster has or can start"):
        capacity.Capacity(0.5, 0.25)


def test_a_gpu_that_was_asked_for_and_is_not_found_ends_the_sweep():
    executor = SimpleNamespace(capacity=SimpleNamespace(gpus_were_asked_for=True))
    Executor._report_missing_gpu(executor, "PyTorch finds none")
    assert "or give --gpus-per-trial 0" in str(executor.error)
