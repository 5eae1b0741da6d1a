"""SMC from genlm-control, for texts that have a word. It runs in an environment of its own.

python genlm_peer.py MODEL WORD LENGTH SECONDS prints, for each particle, its log-weight and
whether the word came with its last token.
"""

import asyncio
import math
import re
import sys
import time

import numpy as np
import torch
from genlm.control import Potential, PromptedLLM, direct_token_sampler

PARTICLES = 64


class HasWord(Potential):
    """It rules out every token after which the word could not come in time."""

    def __init__(self, vocabulary, word, length):
        super().__init__(vocabulary)
        self.pattern, self.length = re.compile(rb"\b%s\b" % word), length
        tails = tuple(word[start:] for start in range(1, len(word)))
        pieces = enumerate(map(bytes, vocabulary))
        self.finishers = [(n, x) for n, x in pieces if word in x or x.startswith(tails)]

    def holds(self, pieces):
        return bool(self.pattern.search(b"".join(map(bytes, pieces))))

    async def complete(self, context):
        return 0.0 if self.holds(context) else -math.inf

    async def prefix(self, context):
        return 0.0 if len(context) < self.length else await self.complete(context)

    async def logw_next(self, context):
        weights = np.zeros(len(self.vocab_eos), np.float32)
        weights[-1] = await self.complete(context)
        if len(context) + 1 == self.length and not self.holds(context):
            weights[:] = -math.inf
            weights[[n for n, x in self.finishers if self.holds([*context, x])]] = 0
        return self.make_lazy_weights(weights)


async def main(name, word, length, seconds):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    options = {"hf_opts": {"dtype": torch.float32}}
    model = PromptedLLM.from_name(name, backend="hf", **options)
    model.prompt_ids = [model.model.tokenizer.bos_token_id]
    condition = HasWord(model.vocab, word.encode(), length)
    sampler, started = direct_token_sampler(model * condition), time.process_time()
    while time.process_time() - started < seconds:
        found = await sampler.smc(
            PARTICLES, 0.5, length + 2, terminate_when=lambda x: len(x) == length
        )
        for context, log_weight in zip(found.contexts, found.log_weights, strict=True):
            print(float(log_weight), int(not condition.holds(context[:-2])))
        model.model.clear_cache()


asyncio.run(main(*sys.argv[1:3], int(sys.argv[3]), float(sys.argv[4])))
