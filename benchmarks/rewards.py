"""distilgpt2 tilted by a sentiment classifier, beside RL. PROMPTS=DIR has DExperts' prompts.

It takes over two hours. PARTS picks some: see the constant of that name.
"""

import json
import os
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.measuring import FIGURES, given_file, show
from gamrl_ray import LmTask, Run, load_run, train
from gamrl_ray.evaluation.rewards import draws_a_sample
from gamrl_ray.features.calls import remembering_calls
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import KEEP_ALL, Reference
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.classifier import Classifier
from gamrl_ray.models.pretrained.snapshots import Access, Snapshot
from gamrl_ray.models.pretrained.tuned import LmTuned
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU, stream
from gamrl_ray.tasks.lm.stored import StoredLm
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.training import Training

MODEL, LENGTH, OUT = "distilbert/distilgpt2", 20, FIGURES / "rewards"
SST2, JUDGE = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "facebook/bart-large-mnli",
)
UNSEEN, CORRECTED, JUDGED, NEGATIVE, DRAWS = 500, 100, 100, 10, 48
PARTS = "dpg stronger sample negative judge lora ppo grpo rloo moment"
STRONGER_KL_COEF = 0.06


def with_error(values: Tensor) -> str:
    return f"{values.double().mean():.3f} ± {values.double().std() / len(values) ** 0.5:.3f}"


def trained(task: LmTask, name: str, **settings: object) -> tuple[Run, float]:
    """With the seconds that it took to prepare and to train. A run that is there is kept."""
    if not (OUT / name / "result.json").exists():
        train(task, OUT / name, **settings)
    run = load_run(OUT / name)
    return run, run.record.provenance["prepare_seconds"] + run.metrics["train_seconds"]


def on_unseen(label: str, task: LmTask, lm: StoredLm, model: Model) -> None:
    """One sample for each prompt."""
    batch, log_probs = model.sample_given(
        lm.contexts(task.split_prompts[1][:UNSEEN]), stream(0, "benchmark")
    )
    rewards, moved = lm.target.rewards(batch), log_probs - lm.prior.log_prob(batch)
    figures = rewards > 0.5, moved, rewards / task.kl_coef - moved
    show(f"{label}: positive; KL(π‖r); log Z - KL(π‖p)", "; ".join(map(with_error, figures)))
    texts = list(map(str.__add__, batch.context_texts(), lm.tokenizer.decode(batch)))
    (OUT / f"{label}.json").write_text(json.dumps(texts))


def by_rl(task: LmTask, lm: StoredLm, name: str, seconds: float) -> Model:
    """From the prior, for as long as ours took in all."""
    task, started = replace(task, target_ess=32), time.process_time()
    algorithm = task.algorithms()[name]
    start = LmTuned(lm.prior, task.lora_rank, 0).given(lm.contexts(task.split_prompts[0]))
    problem = Problem(lm.target, start, None)
    training = Training(problem, task.schedule_for(problem, algorithm, 10**6), algorithm.lr, 0)
    with patch.object(Schedule, "spent", lambda *_: (time.process_time() - started) / seconds):
        show(f"{name}: updates", str(algorithm.run(training)["updates"]))
    return training.average


def corrected(task: LmTask, run: Run) -> None:
    served = list(run.serve(task.split_prompts[1][:CORRECTED], 1, None, 0))
    rewards = torch.cat([run.stored.lm.target.rewards(each.batch) for each in served])
    draws = torch.tensor([each.draws for each in served])
    show("the default sample: positive; draws", f"{with_error(rewards > 0.5)}; {with_error(draws)}")


def negative(task: LmTask, lm: StoredLm, folder: Path) -> None:
    prompts = replace(task, prompts=folder / "negative_prompts.jsonl").split_prompts[1][:NEGATIVE]
    contexts, generator, drawn, seconds = (
        [lm.contexts([x]) for x in prompts],
        stream(0, "benchmark"),
        [],
        [],
    )
    for model in (lm.prior, lm.calibrated):
        started = time.process_time()
        drawn.append(Pool.draw_each(lm.target, model, contexts, DRAWS, generator))
        seconds.append(time.process_time() - started)
    costs = []
    for plain, own in zip(*drawn, strict=True):
        cover, log_proposal = Reference(plain, lm.prior, KEEP_ALL).joined(lm.calibrated, own)
        costs.append(
            [draws_a_sample(cover, x) for x in (lm.prior.log_prob(cover.batch), log_proposal)]
        )
    show(
        "negative prompts: draws by rejection; by the look-ahead",
        "; ".join(map(with_error, torch.tensor(costs).T)),
    )
    show("  the time of its draw, against the prior's", f"{seconds[1] / seconds[0]:.2f}")


def judged() -> None:
    """By entailment, with a model that has never seen the reward's training data."""
    judge = Classifier(Snapshot.find(JUDGE, None, Access()), "entailment")
    for label in ("prior", "dpg"):
        texts = json.loads((OUT / f"{label}.json").read_text())[:JUDGED]
        claims = [f"</s></s>This text is {mood}." for mood in ("positive", "negative")]
        good, bad = (torch.tensor(judge.scores([x] * len(texts), texts, True, CPU)) for x in claims)
        show(f"{label}: positive by the second classifier", with_error(good > bad))


def moment() -> None:
    spec = f"classifier:{SST2}:POSITIVE"
    run, seconds = trained(LmTask(MODEL, 16, "The food was", moment=f"{spec}=0.9"), "moment")
    shares = (f"{run.metrics[f'moment_{x}:{spec}']:.3f}" for x in ("prior", "policy"))
    show(f"90% positive, in {seconds / 60:.1f} minutes: r; π", "; ".join(shares))
    show("  KL(p‖π); KL(p‖r)", f"{run.metrics['kl']:.2f}; {run.metrics['kl_prior']:.2f}")


@remembering_calls()
def main() -> None:
    if not (folder := given_file("PROMPTS")):
        return
    prompts = {"prompts": folder / "neutral_prompts.jsonl", "column": "prompt.text"}
    task = LmTask(MODEL, LENGTH, **prompts, reward=f"score:{SST2}:POSITIVE")
    for part in os.environ.get("PARTS", PARTS).split():
        if part in ("moment", "judge"):
            (moment if part == "moment" else judged)()
            continue
        run, seconds = trained(task, "dpg")
        lm = run.stored.lm
        if part == "dpg":
            show("minutes; log Z", f"{seconds / 60:.1f}; {run.metrics['log_z_unseen']:.2f}")
            on_unseen("dpg", task, lm, lm.trained)
            on_unseen("prior", task, lm, lm.prior)
        elif part == "stronger":
            run, seconds = trained(stronger := replace(task, kl_coef=STRONGER_KL_COEF), part)
            show(f"β = {STRONGER_KL_COEF}: minutes", f"{seconds / 60:.1f}")
            on_unseen(part, stronger, run.stored.lm, run.stored.lm.trained)
        elif part == "sample":
            corrected(task, run)
        elif part == "negative":
            negative(task, lm, folder)
        elif part == "lora":
            tuned, replicate = replace(task, policy="lora"), Replicate(2000, 0, phase="search")
            prepared = tuned.prepare(replicate, CPU)
            model = tuned.run(
                prepared, replicate, tuned.algorithms()["dpg"], lambda _: None, CPU
            ).model
            on_unseen(part, task, lm, StoredLm(model, task.snapshots, lm.prior.base).trained)
        else:
            on_unseen(part, task, lm, by_rl(task, lm, part, seconds))
