"""How many trials a cluster has room for, now or once it has grown."""

import math
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
import yaml

from gamrl_ray.console import say
from gamrl_ray.errors import require
from gamrl_ray.sweep.on_ray.cluster import BOOTSTRAP
from gamrl_ray.sweep.settings import GPU_SHARE

Resources = Mapping[str, float]
JOIN_SECONDS = 600.0
# A head need not have a GPU to ask, so a share is worked out for a T4's memory.
GPU_BYTES = 15e9


def _bootstrap_text() -> str:
    path = Path.home() / BOOTSTRAP
    return path.read_text() if path.is_file() else ""


def head_config() -> Mapping[str, Any]:
    """`ray up` leaves it on the head alone, which need not be where the driver runs."""
    on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(_bootstrap_text)
    return yaml.safe_load(ray.get(on_head.remote())) or {}


def startable_nodes(config: Mapping[str, Any]) -> list[Resources]:
    """Every node that the autoscaler may run, going by a config that `ray up` has filled in."""
    types, head = config.get("available_node_types", {}), config.get("head_node_type")
    workers = [
        kind.get("resources", {})
        for kind in types.values()
        for _ in range(min(kind.get("max_workers", 0), config.get("max_workers", 0)))
    ]
    workers.sort(key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)), reverse=True)
    return [types[head].get("resources", {}), *workers[: config["max_workers"]]] if head else []


def slots_on(node: Resources, gpus_per_trial: float) -> int:
    by_cpu = int(node.get("CPU", 0))
    if not gpus_per_trial:
        return by_cpu
    return min(by_cpu, int(node.get("GPU", 0)) * math.floor(1 / gpus_per_trial + 1e-9))


def gpu_share(trial_bytes: int) -> float:
    return max(GPU_SHARE, 1 / max(GPU_BYTES // max(trial_bytes, 1), 1))


def live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def wait_for_nodes(expected: int) -> None:
    """A sweep's share of a GPU and its search batch follow from the nodes that it first sees."""
    deadline, said = time.monotonic() + JOIN_SECONDS, 0
    while (joined := len(live_nodes())) < expected:
        require(
            time.monotonic() < deadline,
            f"only {joined} of {expected} nodes have joined: see `ray status`, or go on without "
            f"the others by --nodes {joined}",
        )
        if joined != said:
            say(f"Waiting for nodes: {joined} of {expected} have joined (--nodes {joined} goes on)")
        said = joined
        time.sleep(1)


def autoscaler_report() -> str:
    """The latest of what `ray status` has as pending and as failed."""
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "status", f"--address={address}"]
    try:
        text = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except subprocess.TimeoutExpired:
        return "`ray status` does not answer"
    sections = re.findall(r"^(?:Pending|Recent failures):\n .*", text, re.MULTILINE)
    return "; ".join(" ".join(x.split()) for x in sections) or " ".join(text.split())[:300]


class Capacity:
    """A trial takes one CPU core and a share of a GPU."""

    def __init__(
        self,
        gpus_per_trial: float | None,
        usual_share: float,
        is_joined: bool = False,
        nodes: int | None = None,
    ) -> None:
        self.is_joined, config = is_joined, head_config() if is_joined else {}
        provider = config.get("provider", {})
        # One's own machines are all meant to be there, and their resources are unknown until then.
        own = 1 + len(provider.get("worker_ips", [])) if provider.get("type") == "local" else 1
        wait_for_nodes(nodes or min(own, 1 + config.get("min_workers", own)))
        self._startable, self._slots, self._checked = startable_nodes(config), 0, -math.inf
        has_gpu = any(node.get("GPU") for node in self._startable + live_nodes())
        self.gpus_per_trial = usual_share * has_gpu if gpus_per_trial is None else gpus_per_trial
        self.gpus_were_asked_for = bool(gpus_per_trial)
        gpus = f" and --gpus-per-trial {self.gpus_per_trial:g}" if self.gpus_per_trial else ""
        self.needs = f"a CPU core{gpus}"
        # A cluster that has scaled to zero under a config that is not known may yet grow.
        self._fewest = int(is_joined and not config and not any(x.get("CPU") for x in live_nodes()))
        require(
            self.slots(),
            f"a trial needs {self.needs}, and no node that the cluster has or can start has it",
        )

    def slots(self) -> int:
        if time.monotonic() > self._checked + 5:
            self._checked = time.monotonic()
            self._slots = max(
                sum(slots_on(node, self.gpus_per_trial) for node in nodes)
                for nodes in (self._startable, live_nodes())
            )
        return max(self._slots, self._fewest)
