"""A trial's peak memory on random data, at and near the limits. Takes about an hour."""

import random
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

from benchmarks.measuring import show
from gamrl_ray import DataTask, train
from gamrl_ray.evaluation.metrics import Evaluation
from gamrl_ray.models import likelihood

# Symbols, length, sequences, algorithm, policy, batch size, and the size of each sample if it is
# cut down. A large vocabulary is slow to sample, and its memory is in the weights and the updates.
CASES = [
    (5000, 400, 300, "dpg_off", "copy", 64, 200),
    (20_000, 1000, 300, "dpg_actor_critic", "copy", 8, 10),
    (20_000, 1000, 300, "dpg_baseline", "twisted", 8, 10),
    (4, 10_000, 12_500, "dpg_off", "copy", 64, None),
]
SAMPLE_SIZES = ("tasks.data.SAMPLES", "energy.twisting.ROLLOUTS")
FEW_PARTICLES = {"evaluation.exact.RUNS": 2, "evaluation.exact.PARTICLES": 2}


def peak(
    symbols: int,
    length: int,
    sequences: int,
    algorithm: str,
    policy: str,
    batch_size: int,
    samples: int | None,
) -> float:
    """In MB. The prior and the policy make only their first updates, which take as much as any."""
    generator, unit = random.Random(0), "words" if symbols > 4 else "characters"
    words = [f"w{n}" for n in range(symbols)] if unit == "words" else "ACGT"
    join = (" " if unit == "words" else "").join
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "data.txt")
        with path.open("w") as file:
            file.writelines(
                join(generator.choices(words, k=length)) + "\n" for _ in range(sequences)
            )
        task = DataTask(
            path,
            tokens=unit,
            feature="length",
            policy=policy,
            max_updates=2,
            batch_size=batch_size,
            target_ess=samples,
        )
        stack.enter_context(patch.object(likelihood, "islice", lambda updates, n: [next(updates)]))
        shorter = partial(likelihood.fit_to_convergence, max_updates=1)
        stack.enter_context(patch.object(likelihood, "fit_to_convergence", shorter))
        if samples:
            vars(task)["_recipe"] = replace(task._recipe, target_ess=samples, max_draws=samples)
            for name, size in (dict.fromkeys(SAMPLE_SIZES, samples) | FEW_PARTICLES).items():
                stack.enter_context(patch(f"gamrl_ray.{name}", size))
            few = partial(Evaluation, samples=samples)
            stack.enter_context(patch("gamrl_ray.tasks.matching.gam_recipe.Evaluation", few))
            schedule = replace(task.twisted_schedule(), own_samples=samples)
            stack.enter_context(patch.object(DataTask, "twisted_schedule", lambda _: schedule))
        train(task, algorithm=algorithm)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for case in CASES:
            label = "{:,} symbols, length {:,}, {:,} sequences, {}, {}".format(*case)
            show(label, f"{fresh.submit(peak, *case).result():,.0f} MB")
