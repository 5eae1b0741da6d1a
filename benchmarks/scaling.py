"""What ten times the samples, the length or the data costs."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks.measuring import show
from benchmarks.sampling import MOTIF, white_noise
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.models.likelihood import fit_as_published
from gamrl_ray.seeding import stream


def sample_and_score(n: int, length: int) -> None:
    network = white_noise("compact", length, length + 1)
    network.log_prob(network.sample(n, stream(0, "benchmark")))


def train_a_prior(n: int, length: int) -> None:
    data = MotifProcess(MOTIF, length).sample(n, stream(0, "benchmark"))
    fit_as_published(white_noise("compact"), data, data[:100], seed=0, max_epochs=2)


WORK = {"sample and score": sample_and_score, "train a prior": train_a_prior}


def cost(work: str, n: int, length: int) -> tuple[float, float]:
    """Seconds, and the rise in the process's peak memory in MB."""
    torch.set_num_threads(1)
    WORK[work](500, 30)
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    WORK[work](n, length)
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - started, (after - before) / 1024


def main() -> None:
    cases = {
        # Long enough that the first tokens, which strings share and so get cheaply, hardly count.
        "sample and score": [(20_000, 100), (200_000, 100), (20_000, 1000)],
        "train a prior": [(10_000, 30), (100_000, 30)],
    }
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for work, sizes in cases.items():
            costs = [fresh.submit(cost, work, *size).result() for size in sizes]
            for (n, length), (taken, memory) in zip(sizes, costs, strict=True):
                figure = f"{taken:.2f} s ({taken / costs[0][0]:.1f}×), {memory:.0f} MB more"
                show(f"{work}: {n:,} strings of {length}", figure)
