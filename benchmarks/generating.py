"""Sampling distilgpt2 beside transformers' generate, on its plain softmax. Needs the lm extra."""

import torch

from benchmarks.measuring import seconds, show
from gamrl_ray import LmTask
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU, stream
from gamrl_ray.sequences.batch import Prompt
from gamrl_ray.tasks.lm.stored import StoredLm

MODEL, LENGTH, SAMPLES = "distilbert/distilgpt2", 16, 128
PROMPTS = {"no prompt": "", "a prompt": "The committee met on Tuesday, and its report says that"}


def main() -> None:
    task = LmTask(MODEL, LENGTH, require="word:amazing")
    stored = StoredLm(task.prepare(Replicate(64, 0), CPU), task.snapshots, task._base(CPU))
    model = task.snapshots[MODEL].load_model("AutoModelForCausalLM", dtype=torch.float32)
    plain = {"do_sample": True, "top_k": 0, "max_new_tokens": LENGTH, "pad_token_id": 0}
    generator = stream(0, "benchmark")
    for label, text in PROMPTS.items():
        context = stored.contexts([Prompt(text)])
        ids, policy = context.inputs.tokens, stored.twist(0).given(context)
        theirs = {"attention_mask": torch.ones_like(ids), "num_return_sequences": SAMPLES} | plain
        ours = seconds(lambda policy=policy: policy.sample(SAMPLES, generator), 3)
        rival = seconds(lambda ids=ids, theirs=theirs: model.generate(ids, **theirs), 3)
        rates = f"{SAMPLES / ours:.1f}, {SAMPLES / rival:.1f}; {rival / ours:.2f}"
        show(f"{label}: samples a second of a twist, generate; ratio", rates)
