"""A motif trial at 500 strings, and sampling. BASELINE=DIR also runs another checkout."""

import resource
import time

from benchmarks.measuring import beside_baseline, seconds, show
from gamrl_ray import MotifTask
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU, stream
from gamrl_ray.tasks.motif.presets import PRESETS

SEEDS, STRINGS = range(2), 48_000


def trained(task: MotifTask, *given: object) -> tuple[float, dict[str, float]]:
    started, algorithm = time.process_time(), task.algorithms()[task.default_algorithm()]
    metrics = task.run(*given, algorithm, lambda point: None, CPU).metrics
    return time.process_time() - started, metrics


def measure() -> None:
    network = Lstm(2, 40, PRESETS["compact"].architecture, seed=0).make_white_noise(30, 30)
    generator = stream(0, "benchmark")
    show(
        "strings a second", f"{STRINGS / seconds(lambda: network.sample(STRINGS, generator)):,.0f}"
    )
    for seed in SEEDS:
        replicate, started = Replicate(500, seed, MotifTask().variants()[0]), time.process_time()
        prepared = MotifTask().prepare(replicate, CPU)
        preparing, (running, copy) = (
            time.process_time() - started,
            trained(MotifTask(), prepared, replicate),
        )
        figures = f"{copy['updates']} updates, KL {copy['kl']:.3f}, CE {copy['ce_policy']:.4f}"
        show(
            f"seed {seed}: CPU seconds to prepare and to run",
            f"{preparing:.1f} + {running:.1f}; {figures}",
        )
    show("peak memory", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
    twist = trained(MotifTask(policy="twisted", automata=False), prepared, replicate)[1]
    ratio = twist["train_seconds"] / copy["train_seconds"]
    show(
        "training a twist without automata",
        f"{twist['train_seconds']:.1f} s, {ratio:.2f} of the copy's",
    )


def main() -> None:
    beside_baseline(__name__)
