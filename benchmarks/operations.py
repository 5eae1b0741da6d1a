"""Operations and waits in a GPU's round of 25 updates, counted on the CPU with a GPU's choices."""

from collections import Counter
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.measuring import beside_baseline, show
from gamrl_ray import MotifTask
from gamrl_ray.models import devices
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU

# Their result, or its shape, has to reach the host.
WAITING = {"_local_scalar_dense", "nonzero", "bincount", "_unique2", "equal", "masked_select"}


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.overloadpacket.__name__
        is_masked = name == "index" and any(
            x is not None and x.dtype == torch.bool for x in args[1]
        )
        is_view = function.is_view or name == "_unsafe_view"
        self.counts.update(all=1, computing=not is_view, waits=name in WAITING or is_masked)
        return function(*args, **(kwargs or {}))


def measure() -> None:
    replicate = Replicate(500, 0, MotifTask().variants()[0], phase="search")
    prepared = MotifTask().prepare(replicate, CPU)
    for policy in ("copy", "twisted"):
        task, mode, rounds = (
            MotifTask(policy=policy, max_updates=125, round_updates=25),
            Counting(),
            [],
        )

        def report(point: object, mode: Counting = mode, rounds: list[Any] = rounds) -> None:
            rounds.append(mode.counts)
            mode.counts = Counter()

        def tolist(tensor: torch.Tensor, mode: Counting = mode) -> Any:
            mode.counts["waits"] += 1
            return tensor.detach().numpy().tolist()

        choices = patch.object(devices, "CPU_BATCHING", devices.GPU_BATCHING)
        with choices, patch.object(torch.Tensor, "tolist", tolist), mode:
            task.run(prepared, replicate, task.algorithms()["dpg_off"], report, CPU)
        each, computing, waits = (
            median(counts[name] for counts in rounds[3:]) for name in ("all", "computing", "waits")
        )
        show(policy, f"{each:,} operations, {computing:,} of them no views; {waits} waits")


def main() -> None:
    beside_baseline(__name__)
