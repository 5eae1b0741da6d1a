"""Independent random streams, each named by a seed and a purpose."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gamrl_ray.storage import digest

CPU = torch.device("cpu")


def derive_seed(seed: int, purpose: str) -> int:
    return int(digest([seed, purpose]), 16) >> 1


def stream(seed: int, purpose: str, device: torch.device = CPU) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, purpose))


@contextmanager
def global_stream(seed: int, purpose: str) -> Iterator[None]:
    """Seed initialisation and dropout, which take no generator, and restore the caller's state."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.manual_seed(derive_seed(seed, purpose))
        yield
