"""Choosing a device, and every choice that depends on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from gamrl_ray.errors import OutOfMemoryError, require

MAX_THREADS = 1024
# The kernel works on whole blocks of sequences, so it would waste most of its time on fewer.
FEWEST_KERNEL_SEQUENCES = 16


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
    # Small LSTMs run on our own kernel.
    uses_kernel: bool
    # A GPU idles between small operations, so it takes few and large ones, even with more work.
    prefers_few_operations: bool

    def sequences(self, floats_each: int) -> int:
        fewest = min(256, 2**26 // floats_each + 1)
        return max(fewest, min(self.most_sequences, self.floats_a_step // floats_each))


# A power of two would be slow on a CPU, where every row would land in the same cache set.
# The numerical core also runs where PyTorch is all there is.
CPU_BATCHING = Batching(1, True, 2_000_000, 12_000, 2**25, bool(find_spec("numba")), False)
GPU_BATCHING = Batching(48, False, 2**26, 2**16, 2**27, False, True)


def batching_for(device: torch.device) -> Batching:
    return CPU_BATCHING if device.type == "cpu" else GPU_BATCHING


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(name in ("cpu", "cuda"), f"--device must be auto, cpu or cuda, not {name!r}")
    require(name == "cpu" or torch.cuda.is_available(), "--device cuda: PyTorch finds no GPU")
    return torch.device(name)


@contextmanager
def full_precision() -> Iterator[None]:
    """With TF32's three digits, a whole-sequence pass would disagree with the sampler about log π.

    PyTorch has an old and a new set of switches, and reading an old one raises while they differ.
    So both are set, unless the caller has already left the old ones unreadable.
    """
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as restoring:
        for switch in switches:
            restoring.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):
            restoring.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            restoring.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise OutOfMemoryError(
            "the GPU is out of memory: lower --batch-size or --length, or take a smaller model; in "
            "a sweep, raise --gpus-per-trial"
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            advice = "lower --hidden, --batch-size or the size"
            raise OutOfMemoryError(f"out of memory: {advice}") from None
        raise


@contextmanager
def run_conditions(threads: int | None = 1) -> Iterator[None]:
    """Fix what rounding depends on. Without `threads`, their number stays as it is."""
    before = torch.get_num_threads()
    threads = before if threads is None else threads
    require(
        1 <= threads <= MAX_THREADS, f"--threads must be from 1 to {MAX_THREADS}, not {threads}"
    )
    torch.set_num_threads(threads)
    try:
        with full_precision(), explaining_lack_of_memory():
            yield
    finally:
        torch.set_num_threads(before)
