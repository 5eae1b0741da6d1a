"""Checkpoints: slow loops offer their state, and whoever runs the job decides where it goes."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from gamrl_ray.errors import UserError
from gamrl_ray.storage import Bundle

SECONDS, MOST_SHARE = 30.0, 0.03
# A guess for the way to the driver's disk, which a worker does not wait for.
BYTES_A_SECOND = 100e6


@dataclass
class Checkpoints:
    """Those of one job. Its loops are numbered as they begin, which is the same in each attempt."""

    save: Callable[[Bundle], None]
    stored: Bundle | None = None
    seconds: float = SECONDS
    _states: dict[str, Callable[[], Bundle]] = field(default_factory=dict)
    _loops: int = 0
    _cost: float = 0.0
    _saved: float = field(default_factory=time.monotonic)
    _cpu_clock: float = field(default_factory=time.process_time)

    def _save(self) -> None:
        started, whole = time.monotonic(), Bundle()
        whole.info["cpu_seconds"] = earlier_cpu_seconds() + time.process_time() - self._cpu_clock
        for name, make in self._states.items():
            whole.info[name] = (state := make()).info
            whole.arrays |= {f"{name}/{key}": array for key, array in state.arrays.items()}
        self.save(whole)
        self._saved, size = time.monotonic(), sum(x.nbytes for x in whole.arrays.values())
        self._cost = self._saved - started + size / BYTES_A_SECOND


@dataclass(frozen=True)
class Loop:
    _job: Checkpoints | None
    _name: str = ""
    _bytes: int = 0

    @property
    def stored(self) -> Bundle | None:
        whole = self._job and self._job.stored
        if not whole or self._name not in whole.info:
            return None
        return Bundle(whole.info[self._name], whole.group(self._name))

    def offer(self, make: Callable[[], Bundle]) -> None:
        """`make` may be called at any later offer of the job, even once this loop has ended."""
        if job := self._job:
            job._states[self._name] = make
            cost = max(job._cost, self._bytes / BYTES_A_SECOND)
            wait = job.seconds and max(job.seconds, cost / MOST_SHARE)
            if time.monotonic() >= job._saved + wait:
                job._save()


_job: ContextVar[Checkpoints | None] = ContextVar("checkpoints", default=None)


@contextmanager
def checkpointing(job: Checkpoints | None) -> Iterator[None]:
    token = _job.set(job)
    try:
        yield
    finally:
        _job.reset(token)


def earlier_cpu_seconds() -> float:
    """What the job had spent by the checkpoint that it carries on from."""
    job = _job.get()
    return float(job.stored.info.get("cpu_seconds", 0)) if job and job.stored else 0.0


def begin_loop(parameters: list[Tensor]) -> Loop:
    """A generator's state is its device's own, so a loop on another device starts again."""
    if (job := _job.get()) is None:
        return Loop(None)
    job._loops += 1
    # A state holds the weights several times: as Adam's moments, an average and a best.
    size = 6 * sum(each.numel() * each.element_size() for each in parameters)
    return Loop(job, f"loop {job._loops} on {parameters[0].device.type}", size)


def read_checkpoint(path: Path, say: Callable[[str], None]) -> Bundle | None:
    if not path.exists():
        return None
    try:
        return Bundle.read(path)
    except UserError:
        say(f"warning: {path} is damaged, so that work starts again")
        path.unlink()
        return None


def add_tensors(bundle: Bundle, group: str, tensors: Mapping[str, Tensor]) -> None:
    bundle.add(group, {name: each.detach().cpu().numpy() for name, each in tensors.items()})


def tensors_in(bundle: Bundle, group: str, device: torch.device | None = None) -> dict[str, Tensor]:
    return {name: torch.tensor(x, device=device) for name, x in bundle.group(group).items()}
