"""Steering distilgpt2: a twist, DPG with LoRA, rejection and genlm-control. Takes two hours."""

import math
import os
import time

import torch

from benchmarks.measuring import FIGURES, show
from benchmarks.peers import run_peer
from gamrl_ray import LmTask, Run, load_run, train
from gamrl_ray.seeding import stream

MODEL, LENGTH, SECONDS, REJECTION_DRAWS = "distilbert/distilgpt2", 16, 900, 500
BETA, KEPT = 3, 300
SENTIMENT = "classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
# Each goal, with its sizes for a twist and for LoRA.
GOALS = {
    "amazing": ({"require": "word:amazing"}, 12_000, 2500),
    "she": ({"moment": "word:she=0.5"}, 12_000, 2500),
    "positive": ({"moment": f"{SENTIMENT}=0.9"}, 10_000, 2500),
}
SHOWN = ("kl", "tvd", "ess", "log_z", "moment_", "position_", "last_", "distinct_2", "self_bleu")


def trained(label: str, task: LmTask, size: int, algorithm: str) -> Run:
    """A run that is already there is kept."""
    if not (out := FIGURES / "steering" / label).joinpath("result.json").exists():
        train(task, out, size=size, algorithm=algorithm)
    run = load_run(out)
    minutes = (run.record.seconds + run.record.provenance["prepare_seconds"]) / 60
    show(label, f"size {run.record.setting.size:,} in {minutes:.1f} minutes")
    for name, value in run.metrics.items():
        if name.startswith(SHOWN) and value is not None:
            show(f"  {name[:50]}", f"{value:.4f}")
    for text in run.sample(3, "policy"):
        show("  sample", repr(text))
    return run


def rejection(run: Run) -> None:
    """Its samples are exact, so the question is how many it gives."""
    prior, gam = run.stored.model("prior"), run.stored.target(None)
    started = time.process_time()
    gam.log_tilt(prior.sample(REJECTION_DRAWS, stream(0, "benchmark")))
    draws = REJECTION_DRAWS * SECONDS / (time.process_time() - started)
    rate = math.exp(run.metrics["log_z"] - gam.log_bound(LENGTH))
    show("plain rejection", f"accepts {rate:.2g}: {rate * draws:,.0f} of {draws:,.0f} draws")


def corrected(run: Run) -> None:
    kept, gam = run.quasi_rejection(0, BETA), run.stored.target(None)
    share = gam.weighted_values(run.target().at(BETA).sample(KEPT, stream(0, "benchmark"))).mean()
    figures = f"total variation {kept.total_variation:.2f}, feature {share:.2f}"
    show(f"the twist with β = {BETA}", f"accepts {kept.acceptance:.2f}: {figures}")


def genlm() -> None:
    found = run_peer("genlm-control==0.4.1", "genlm_peer.py", MODEL, "amazing", LENGTH, SECONDS)
    log_weights, is_last = torch.tensor(found).T
    log_z = log_weights.logsumexp(0) - math.log(len(found))
    show("genlm-control", f"{len(found):,} particles, log Z {log_z:.2f}")
    shares = is_last.mean(), log_weights.softmax(0) @ is_last
    show("  the word is last in", "{:.0%} of them, and {:.0%} of their weight".format(*shares))


def main() -> None:
    for name in os.environ.get("GOALS", " ".join(GOALS)).split():
        goal, twisted_size, lora_size = GOALS[name]
        twist = LmTask(MODEL, LENGTH, precision="bfloat16", **goal)
        rejection(run := trained(f"{name}-twisted", twist, twisted_size, "dpg_baseline"))
        if "moment" in goal:
            corrected(run)
        trained(f"{name}-lora", LmTask(MODEL, LENGTH, policy="lora", **goal), lora_size, "dpg_off")
        if name == "amazing":
            genlm()
