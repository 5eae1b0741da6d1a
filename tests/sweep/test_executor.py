from types import SimpleNamespace

import pytest

from gamrl_ray.sweep.on_ray.executor import _Queue


@pytest.mark.parametrize(("slots", "chosen"), [(3, 2), (5, 4), (64, 6)])
def test_an_idle_actor_passes_over_the_trials_whose_actors_are_starting(slots, chosen):
    """Two trials run and one actor is idle, so the other slots go to the oldest pending trials."""
    trials = [SimpleNamespace(status="RUNNING" if n < 2 else "PENDING", n=n) for n in range(7)]
    executor = SimpleNamespace(capacity=SimpleNamespace(slots=lambda: slots), started=trials[:2])
    controller = SimpleNamespace(get_trials=lambda: trials)
    assert _Queue(executor).choose_trial_to_run(controller).n == chosen
