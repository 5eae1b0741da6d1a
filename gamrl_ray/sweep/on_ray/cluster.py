"""Starting or joining Ray."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import ray

# Ray has no public way to ask for this machine's cluster without a minutes-long wait on a stale
# one, nor to keep to loopback once it is imported. tests/sweep/test_ray_internals.py guards both.
from ray._private import ray_constants
from ray._private.utils import read_ray_address

from gamrl_ray.console import terminating_like_ctrl_c
from gamrl_ray.errors import UserError, require
from gamrl_ray.user_code.importing import is_in_foreign_folder

BOOTSTRAP = "ray_bootstrap_config.yaml"
# Ray adds up to 68 bytes to its temporary folder, and a socket's path has room for 107, or on
# macOS for 103.
LONGEST_FOLDER = 107 - 68 if sys.platform == "linux" else 103 - 68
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
def ray_session(address: str | None, user_modules: list[ModuleType]) -> Iterator[bool]:
    """Use the caller's Ray if there is one, or else connect. Gives False for a private one."""
    is_joined = ray.is_initialized() or address is not None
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
                with _away_from_foreign_files(stack):
                    ray.init(address or "local", **arguments)
            except ConnectionError as error:
                raise UserError(f"cannot join Ray: {str(error).splitlines()[0]}") from None
        logger.setLevel(logging.CRITICAL)
        # After ray.init, whose own handler prints a C++ trace.
        stack.enter_context(terminating_like_ctrl_c())
        yield is_joined


@contextmanager
def _away_from_foreign_files(session: ExitStack) -> Iterator[None]:
    """Ray puts the current folder first on its workers' import path."""
    if not is_in_foreign_folder():
        yield
        return
    empty = session.enter_context(tempfile.TemporaryDirectory())
    with environment({"GAMRL_USER_FOLDER": str(Path.cwd())}), chdir(empty):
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
