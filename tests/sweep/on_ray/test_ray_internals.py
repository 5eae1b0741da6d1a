"""The two private parts of Ray that the sweep relies on."""

import socket

from ray._private import ray_constants, services, utils

from gamrl_ray.sweep.on_ray.cluster import find_cluster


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
