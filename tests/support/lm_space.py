"""Every sequence of a tiny model, and what is exactly true of them."""

import torch
from transformers import AutoModelForCausalLM

from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.tasks.lm.stored import StoredLm
from tests.support.enumeration import every_sequence
from tests.support.tiny_lm import END_TOKEN, TOKENS, plain_log_probs

LENGTH = 3
ROWS = [row for row in every_sequence(len(TOKENS), LENGTH).rows() if END_TOKEN not in row]
SPACE = Batch.of(ROWS)
BYTES = {"Ġ": b" ", "Ã": b"\xc3", "©": b"\xa9"}
TEXTS = [
    b"".join(BYTES.get(x, x.encode()) for token in row for x in TOKENS[token]).decode(
        errors="replace"
    )
    for row in ROWS
]


@torch.no_grad()
def log_prior(folder, prompt=(END_TOKEN,)):
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    return plain_log_probs(model, list(prompt), ROWS, LENGTH)


def stored_lm(task, size=512):
    return StoredLm(task.prepare(Replicate(size, 0), CPU), task.snapshots, task._base(CPU))


def shaken(policy, scale=0.3):
    generator = torch.Generator().manual_seed(0)
    for each in policy.trainable_parameters():
        each.data.add_(scale * torch.randn(each.shape, generator=generator))
    return policy
