"""Where and with what a run was made."""

import functools
import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from gamrl_ray.storage import Json


@functools.cache
def _software() -> Json:
    versions = {"python": platform.python_version()}
    for package in ("gamrl-ray", "torch", "numpy", "scipy", "ray", "optuna"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    checkout, commit = Path(__file__).parents[2], None
    if (checkout / ".git").exists():
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
        try:
            commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        except OSError:
            commit = None
    return {"versions": versions, "commit": commit}


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def provenance(device: torch.device) -> Json:
    return _software() | {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "host": platform.node(),
        "peak_memory_mb": round(_peak_bytes() / 2**20),
    }
