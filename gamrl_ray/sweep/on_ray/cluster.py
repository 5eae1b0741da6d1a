"""Starting or joining Ray, and how many trials it has room for."""

import logging
import math
import os
import secrets
import site
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
import yaml

# Ray has no public way to ask for this machine's cluster without a minutes-long wait on a stale
# one, nor to keep to loopback once it is imported. tests/sweep/test_ray_internals.py guards both.
from ray._private import ray_constants
from ray._private.utils import read_ray_address

from gamrl_ray.errors import UserError, require
from gamrl_ray.sweep.settings import GPU_SHARE

BOOTSTRAP = "ray_bootstrap_config.yaml"
# Ray adds up to 68 bytes to its temporary folder, and a socket's path has room for 107, or on
# macOS for 103.
LONGEST_FOLDER = 107 - 68 if sys.platform == "linux" else 103 - 68
Resources = Mapping[str, float]
QUIET = {"RAY_SCHEDULER_EVENTS": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps a single node on loopback on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    # One for the process, since Ray keeps the first token that it reads.
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def find_cluster(address: str | None) -> str | None:
    """The address to join, or None to start a private Ray."""
    address = address or os.environ.get("RAY_ADDRESS")
    if address == "local":
        return None
    if address in (None, "auto"):
        started_here = read_ray_address()
        if started_here and _answers(started_here):
            return str(started_here)
        require(address is None, "--address auto: no Ray cluster is running on this machine")
        return None
    require(_answers(str(address)), f"no Ray cluster answers at {address}: give its HOST:PORT")
    return address


@contextmanager
def ray_session(address: str | None, user_modules: list[ModuleType]) -> Iterator[None]:
    """Use the caller's Ray if there is one. Otherwise connect, and disconnect afterwards."""
    with ExitStack() as stack:
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        if not ray.is_initialized():
            stack.enter_context(environment(QUIET))
            arguments: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
            if address is None:
                stack.enter_context(_calling_nobody())
                stack.enter_context(environment({"RAY_TMPDIR": _socket_folder()}))
                arguments["include_dashboard"] = False
            elif user_modules:
                arguments["runtime_env"] = {"py_modules": user_modules}
            stack.callback(ray.shutdown)
            try:
                ray.init(address or "local", **arguments)
            except ConnectionError as error:
                raise UserError(f"cannot join Ray: {str(error).splitlines()[0]}") from None
        logger.setLevel(logging.CRITICAL)
        yield


def _socket_folder() -> str:
    chosen = os.environ.get("RAY_TMPDIR")
    folder = chosen or tempfile.gettempdir()
    if len(os.fsencode(folder)) <= LONGEST_FOLDER:
        return folder
    require(not chosen, f"RAY_TMPDIR is too long for Ray's sockets: {LONGEST_FOLDER} bytes at most")
    return "/tmp"


@contextmanager
def _calling_nobody() -> Iterator[None]:
    """Ray probes cloud metadata addresses unless its home folder holds a cluster's config."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, BOOTSTRAP).write_text("{}")
        homes = {"GAMRL_USER_HOME": str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
        before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            with environment(LOCAL | homes | {"HOME": home}):
                yield
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = before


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


class Capacity:
    """A trial takes one CPU core and a share of a GPU."""

    def __init__(self, gpus_per_trial: float | None, uses_gpu: bool) -> None:
        bootstrap = Path.home() / BOOTSTRAP
        config = yaml.safe_load(bootstrap.read_text()) if bootstrap.is_file() else {}
        self._startable, self._slots, self._checked = startable_nodes(config), 0, -math.inf
        has_gpu = any(node.get("GPU") for node in self._startable + self._live())
        default = GPU_SHARE if has_gpu and uses_gpu else 0.0
        self.gpus_per_trial = default if gpus_per_trial is None else gpus_per_trial
        self.gpus_were_asked_for = bool(gpus_per_trial)
        wanted = f" and --gpus-per-trial {self.gpus_per_trial:g}" if self.gpus_per_trial else ""
        require(
            self.slots(),
            f"a trial needs a CPU core{wanted}, and no node that the cluster has or can start "
            "offers that",
        )

    @staticmethod
    def _live() -> list[Resources]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def slots(self) -> int:
        if time.monotonic() > self._checked + 5:
            self._checked = time.monotonic()
            self._slots = max(
                sum(slots_on(node, self.gpus_per_trial) for node in nodes)
                for nodes in (self._startable, self._live())
            )
        return self._slots
