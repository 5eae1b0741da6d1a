"""The CPU time of 20 trials of one lm cell, against that of one run."""

import time
from dataclasses import replace

from benchmarks.measuring import show
from gamrl_ray import LmTask
from gamrl_ray.features.calls import remembering_calls
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU

TRIALS, SIZE = 20, 1000


def cell(task: LmTask, replicate: Replicate, trials: int) -> tuple[float, float]:
    """The seconds of the preparation, and of the trials."""
    started, default = time.process_time(), task.algorithms()[task.default_algorithm()]
    with remembering_calls():
        prepared, ready = task.prepare(replicate, CPU), time.process_time()
    for trial in range(trials):
        with remembering_calls():
            algorithm = replace(default, lr=default.space()["lr"].at((trial + 0.5) / trials))
            task.run(prepared, replicate, algorithm, lambda point: None, CPU)
    return ready - started, time.process_time() - ready


def main() -> None:
    task = LmTask("distilbert/distilgpt2", 16, require="word:amazing")
    one, many = (
        cell(task, Replicate(SIZE, 0), 1),
        cell(task, Replicate(SIZE, 0, phase="search"), TRIALS),
    )
    show("one run: seconds to prepare and to run", "{:.0f} + {:.0f}".format(*one))
    show(
        f"{TRIALS} trials",
        "{:.0f} + {:.0f}".format(*many) + f", or {sum(many) / sum(one):.2f} runs",
    )
