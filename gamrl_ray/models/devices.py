"""Choosing a device, and every choice that depends on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from gamrl_ray.errors import UserError, require

MAX_THREADS = 1024


@dataclass(frozen=True)
class Batching:
    """How work is cut up. It changes speed and memory, and no probability."""

    # Asking whether every sequence has ended makes the host wait for a GPU.
    steps_between_end_checks: int
    # Sharing the work of equal prefixes makes the host wait at every step.
    shares_prefixes: bool
    # For sampling and scoring: few enough to stay in a CPU's cache, or enough to fill a GPU.
    floats_a_step: int
    most_sequences: int
    # Past this many activations, an update is recomputed in parts during its backward pass.
    floats_an_update: int

    def sequences(self, floats_each: int) -> int:
        fewest = min(256, 2**26 // floats_each + 1)
        return max(fewest, min(self.most_sequences, self.floats_a_step // floats_each))


# A power of two would be slow on a CPU, where every row would land in the same cache set.
CPU_BATCHING = Batching(1, True, 2_000_000, 12_000, 2**25)
GPU_BATCHING = Batching(8, False, 2**26, 2**16, 2**27)


def batching_for(device: torch.device) -> Batching:
    return CPU_BATCHING if device.type == "cpu" else GPU_BATCHING


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(name in ("cpu", "cuda"), f"--device must be auto, cpu or cuda, not {name!r}")
    require(name == "cpu" or torch.cuda.is_available(), "--device cuda: PyTorch finds no GPU")
    return torch.device(name)


@contextmanager
def run_conditions(threads: int = 1) -> Iterator[None]:
    """Fix what rounding depends on, and give a lack of memory one line."""
    require(
        1 <= threads <= MAX_THREADS, f"--threads must be from 1 to {MAX_THREADS}, not {threads}"
    )
    before, tf32 = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
    torch.set_num_threads(threads)
    # With TF32's three digits, cuDNN's LSTM would disagree with the sampler about log π.
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise UserError("out of memory: lower --hidden, --batch-size or the size") from None
        raise
    finally:
        torch.set_num_threads(before)
        torch.backends.cudnn.allow_tf32 = tf32
