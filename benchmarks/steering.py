"""Steering distilgpt2 to a word, beside masking, rejection and genlm-control. PARTS picks some."""

import math
import os
import time
from statistics import fmean

import torch

from benchmarks.measuring import FIGURES, show
from benchmarks.peers import run_peer
from gamrl_ray import LmTask, Run, load_run, train
from gamrl_ray.models.pretrained.guided import Guided
from gamrl_ray.seeding import stream

MODEL, LENGTH, SECONDS, REJECTION_DRAWS = "distilbert/distilgpt2", 16, 300, 192
GOALS = {"amazing": {"require": "word:amazing"}, "she": {"moment": "word:she=0.5"}}
MASKED = 200
SHOWN = ("kl", "tvd", "ess", "log_z", "moment_", "position_", "last_", "distinct_2", "self_bleu")


def trained(label: str, task: LmTask) -> Run:
    """A run that is already there is kept."""
    if not (out := FIGURES / "steering" / label).joinpath("result.json").exists():
        train(task, out)
    run = load_run(out)
    minutes = (run.metrics["train_seconds"] + run.record.provenance["prepare_seconds"]) / 60
    show(label, f"prepared and trained in {minutes:.1f} minutes")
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


def masked(run: Run) -> None:
    """The guide without its look-ahead, which only rules out what cannot be finished."""
    lm = run.stored.lm
    for label, model in {
        "π": lm.trained,
        "masking": Guided(lm.prior, lm.guide.with_settings(sharpness=0, adaptation=0)),
    }.items():
        batch = model.sample(MASKED, stream(0, "benchmark"))
        is_last = fmean(text.endswith("amazing") for text in lm.tokenizer.decode(batch))
        show(
            f"{label}: the word is last; mean log r",
            f"{is_last:.2f}; {lm.prior.log_prob(batch).mean():.1f}",
        )


def genlm() -> None:
    found = run_peer("genlm-control==0.4.1", "genlm_peer.py", MODEL, "amazing", LENGTH, SECONDS)
    log_weights, is_last = torch.tensor(found).T
    log_z = log_weights.logsumexp(0) - math.log(len(found))
    show("genlm-control", f"{len(found):,} particles, log Z {log_z:.2f}")
    shares = is_last.mean(), log_weights.softmax(0) @ is_last
    show("  the word is last in", "{:.0%} of them, and {:.0%} of their weight".format(*shares))


def main() -> None:
    for name in os.environ.get("PARTS", "amazing she genlm").split():
        if name == "genlm":
            genlm()
            continue
        rejection(run := trained(name, LmTask(MODEL, LENGTH, **GOALS[name])))
        if name == "amazing":
            masked(run)
