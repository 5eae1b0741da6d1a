"""The private parts of Ray that the sweep relies on."""

import socket
from types import SimpleNamespace

from ray._private import ray_constants, services, utils
from ray.tune.utils.object_cache import _ObjectCache

from gamrl_ray.sweep.on_ray.cluster import find_cluster
from gamrl_ray.sweep.on_ray.executor import _Queue


def test_a_cluster_on_this_machine_is_found_only_while_it_answers(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        utils.write_ray_address(address)
        assert find_cluster(None) == address
    assert find_cluster(None) is None


def test_the_constant_keeps_ray_on_loopback(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "elsewhere")
    assert services.get_node_ip_address() == "127.0.0.1"


def test_idle_actors_are_kept_only_for_evaluations_to_come():
    cache, scheduler = _ObjectCache(may_keep_one=False), SimpleNamespace(evaluations_to_come=9)
    trial = SimpleNamespace(placement_group_factory="a core", status="RUNNING")
    controller = SimpleNamespace(
        get_trials=lambda: [trial], _tune_controller=SimpleNamespace(_actor_cache=cache)
    )
    capacity = SimpleNamespace(slots=lambda: 3)
    queue = _Queue(SimpleNamespace(scheduler=scheduler, capacity=capacity, started={}))
    queue.choose_trial_to_run(controller)
    assert [cache.cache_object("a core", actor) for actor in "abcd"] == [True, True, True, False]
    scheduler.evaluations_to_come = 1
    queue.choose_trial_to_run(controller)
    assert [*cache.flush_cached_objects()] == ["a", "b"]
