"""Steering distilgpt2 on two cores: a twist, then LoRA and rejection in its time. Takes hours."""

import math
import time

import torch

from benchmarks.measuring import show
from gamrl_ray import LmTask, Run, train
from gamrl_ray.seeding import stream

MODEL, LENGTH, THREADS, SIZE = "distilbert/distilgpt2", 16, 2, 12_000
SENTIMENT = "classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
GOALS = {
    "amazing": {"require": "word:amazing"},
    "she": {"moment": "word:she=0.5"},
    "positive": {"moment": f"{SENTIMENT}=0.9"},
}
SHOWN = ("kl", "ess", "moment_policy", "moment_ebm", "position_", "last_", "distinct_", "self_bleu")
PILOT_SIZE, REJECTION_DRAWS = 512, 2000


def timed(task: LmTask, size: int) -> tuple[Run, float]:
    started = time.perf_counter()
    return train(task, size=size, threads=THREADS), time.perf_counter() - started


def described(label: str, run: Run, taken: float) -> None:
    size, peak = run.record.setting.size, run.record.provenance["peak_memory_mb"]
    show(label, f"size {size:,} in {taken:.0f} s; this process has peaked at {peak:,} MB")
    for name, value in run.metrics.items():
        if name.startswith(SHOWN):
            show(f"  {name[:50]}", f"{value:.4f}")
    for text in run.sample(3):
        show("  sample", repr(text))


def rejection(run: Run, budget: float) -> None:
    """Its samples are exact, so the question is how many it gives."""
    prior, gam = run.stored.network("prior"), run.stored.energy(None)
    torch.set_num_threads(THREADS)
    started = time.perf_counter()
    gam.log_tilt(prior.sample(REJECTION_DRAWS, stream(0, "benchmark")))
    draws = REJECTION_DRAWS * budget / (time.perf_counter() - started)
    torch.set_num_threads(1)
    rate = math.exp(run.metrics["log_z"] - gam.log_bound(LENGTH))
    show(
        "  plain rejection",
        f"accepts {rate:.2g}, so about {rate * draws:,.0f} samples in that time",
    )


def main() -> None:
    for name, goal in GOALS.items():
        run, budget = timed(LmTask(MODEL, LENGTH, precision="bfloat16", **goal), SIZE)
        described(f"{name}, twisted", run, budget)
        rejection(run, budget)
        lora = LmTask(MODEL, LENGTH, policy="lora", **goal)
        size = int(PILOT_SIZE * budget / timed(lora, PILOT_SIZE)[1])
        described(f"{name}, LoRA", *timed(lora, size))
