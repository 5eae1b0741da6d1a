"""Clocks and output."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = Path("results/benchmarks")


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median, after one call to warm up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def show(label: str, figure: str) -> None:
    print(f"  {label:<57} {figure}", flush=True)


def given_file(variable: str) -> Path | None:
    """Outside data is not shipped, so its path comes from the environment."""
    if variable not in os.environ:
        show("skipped", f"give its file, as in make bench {variable}=PATH")
        return None
    return Path(os.environ[variable]).expanduser()


def beside_baseline(module: str) -> None:
    """Runs its `measure` in a new process, and again on the checkout that BASELINE names."""
    here = Path(__file__).parents[1]
    for folder in filter(None, (here, os.environ.get("BASELINE"))):
        print(f" {'this checkout' if folder is here else 'the baseline'}", flush=True)
        script = (
            f"import sys, torch, gamrl_ray; sys.path.insert(0, {str(here)!r}); "
            "import benchmarks; del sys.path[0]; torch.set_num_threads(1); "
            f"import {module} as benchmark; benchmark.measure()"
        )
        environment = os.environ | {"PYTHONPATH": str(Path(folder).absolute())}  # for Ray's workers
        subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)


def save(figure: "Figure", name: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / name, dpi=110)
    show("the figure", str(FIGURES / name))
