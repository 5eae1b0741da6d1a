"""Requirements that change with the prompt, word lists and schemas. PARTS picks some.

COMMONGEN, WORDS (a folder of lists) and MULTI30K (a folder) give the data.
"""

import json
import os
import re
import tempfile
import time
from pathlib import Path
from statistics import fmean

import sacrebleu
import torch

from benchmarks.measuring import FIGURES, given_file, show
from gamrl_ray import LmTask, Run, load_run, train
from gamrl_ray.energy.lookahead import lookahead_of
from gamrl_ray.features.specs import Resources, parse_feature
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.guided import Guided
from gamrl_ray.seeding import CPU, stream
from gamrl_ray.sequences.batch import Batch, Prompt

MODEL, OUT = "distilbert/distilgpt2", FIGURES / "constraints"
SETS, TIMED_SETS, EACH, BANNED, SOURCES = 200, 8, 4, 1000, 100
NUMERAL = r"\b\d+\b"


def trained(name: str, task: LmTask, size: int) -> Run:
    if not (OUT / name / "result.json").exists():
        train(task, OUT / name, size=size)
    run = load_run(OUT / name)
    minutes = (run.metrics["train_seconds"] + run.record.provenance["prepare_seconds"]) / 60
    show(f"{name}, size {size:,}", f"prepared and trained in {minutes:.1f} minutes")
    return run


def rivals(run: Run) -> dict[str, Model]:
    lm = run.stored.lm
    masking = Guided(lm.prior, lm.guide.with_settings(sharpness=0, adaptation=0))
    return {"π": lm.trained, "masking": masking, "r": lm.prior}


def drawn(run: Run, prompts: list[Prompt], n: int) -> dict[str, list[Batch]]:
    """A few prompts at a time for all the models, which then share their look-aheads."""
    found: dict[str, list[Batch]] = {}
    for start in range(0, len(prompts), 32):
        for name, model in rivals(run).items():
            context = run.stored.lm.contexts(prompts[start : start + 32])
            batch = model.sample_given(
                context[context.index.repeat_interleave(n)], stream(start, name)
            )[0]
            found.setdefault(name, []).append(batch)
    return found


def compare(run: Run, batches: dict[str, list[Batch]]) -> None:
    lm = run.stored.lm
    for name, own in batches.items():
        met, log_prior = (
            torch.cat([of(x) for x in own]).double() for of in (lm.target.allows, lm.prior.log_prob)
        )
        error = log_prior.std() / len(log_prior) ** 0.5
        show(
            f"{name}: meets it; mean log r",
            f"{met.mean():.4f}; {log_prior.mean():.1f} ± {error:.1f}",
        )
        show("  sample", repr(lm.tokenizer.decode(own[0][:1])[0]))


def commongen() -> None:
    if path := given_file("COMMONGEN"):
        run, (seen, unseen) = on_concepts(path)
        compare(run, drawn(run, (unseen + seen[::-1])[:SETS], EACH))


def on_concepts(path: Path) -> tuple[Run, tuple[list[Prompt], list[Prompt]]]:
    """The run uses only the first few of training's prompts, so the others are new to it too."""
    options = {"prompt_template": "A short sentence:", "require": "word:{concepts}"}
    task = LmTask(MODEL, 24, prompts=path, **options)
    return trained("commongen", task, 2000), task.split_prompts


def serving() -> None:
    if not (path := given_file("COMMONGEN")):
        return
    run, (seen, _) = on_concepts(path)
    torch.set_num_threads(2)
    for number, model in enumerate(("policy", "target")):
        started, prompts = time.perf_counter(), seen[300 + number * TIMED_SETS :][:TIMED_SETS]
        served = list(run.serve(prompts, EACH, model, 0))
        seconds = (time.perf_counter() - started) / TIMED_SETS
        log_prior = fmean(float(run.stored.lm.prior.log_prob(x.batch).mean()) for x in served)
        show(
            f"--model {model} on two cores: seconds a set; mean log r",
            f"{seconds:.1f}; {log_prior:.1f}",
        )
    torch.set_num_threads(1)


def translation() -> None:
    if not (folder := given_file("MULTI30K")):
        return
    pairs = zip(
        *((folder / f"train.{x}").read_text().splitlines() for x in ("en", "fr")), strict=True
    )
    references = {f"translate English to French: {x}": y for x, y in pairs if re.search(NUMERAL, x)}
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "sources.txt")).write_text("\n".join(references))
        task = LmTask("google-t5/t5-small", 48, prompts=path, require=f"copies:{NUMERAL}")
        run, prompts = trained("t5", task, 512), task.split_prompts[1][:SOURCES]
    compare(run, batches := drawn(run, prompts, 2))
    for name, own in batches.items():
        texts, sources = (
            [x for batch in own for x in of(batch)]
            for of in (run.stored.codec.decode, Batch.context_texts)
        )
        bleu = sacrebleu.corpus_bleu(texts, [[references[each] for each in sources]]).score
        show(f"{name}: sampled BLEU on {len(prompts)} sources", f"{bleu:.1f}")


def lists() -> None:
    if not (folder := given_file("WORDS")):
        return
    with tempfile.TemporaryDirectory() as scratch:
        own = {
            word
            for path in folder.glob("*.txt")
            if path.stem.islower()
            for word in path.read_text().split()
        }
        pieces = LmTask(MODEL, require="length").tokenizer.pieces
        common = (
            x[1:] for x in pieces[1000:] if x[:1] == " " and x[1:].isalpha() and x[1:] not in own
        )
        words = [*own, *(next(common) for _ in range(BANNED - len(own)))]
        (path := Path(scratch, "banned.txt")).write_text("\n".join(words))
        run = trained("ban", LmTask(MODEL, 16, "The court", require=f"not:words:{path}"), 256)
    lm, fields = run.stored.lm, {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = json.dumps({"type": "object", "properties": fields, "required": list(fields)})
    # In another order, so that the list is not one that has been built already.
    resources = Resources({"list": "\n".join(words[::-1]), "schema": schema})
    for spec in ("not:words:list", "json:schema", r"regex:\d\s\w"):
        started = time.perf_counter()
        automaton = parse_feature(spec, lm.tokenizer, resources).automaton().as_requirement()
        lookahead_of(automaton, lm.guide.markov, 16, CPU)
        show(
            f"{spec}: states; seconds until ready",
            f"{len(automaton.moves):,}; {time.perf_counter() - started:.1f}",
        )
    compare(run, drawn(run, lm.prompts, 200))


def main() -> None:
    parts = {each.__name__: each for each in (commongen, serving, translation, lists)}
    for name in os.environ.get("PARTS", " ".join(parts)).split():
        parts[name]()
