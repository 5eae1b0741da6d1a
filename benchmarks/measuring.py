"""Clocks and output."""

import time
from collections.abc import Callable
from statistics import median

import torch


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
    print(f"  {label:<58}{figure}", flush=True)
