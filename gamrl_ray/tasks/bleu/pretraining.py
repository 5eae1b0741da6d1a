"""Training the translator by maximum likelihood."""

import math
import random
from collections.abc import Iterator
from itertools import islice

from gamrl_ray.models.fitting import Fitting
from gamrl_ray.models.optimiser import Optimiser
from gamrl_ray.seeding import global_stream
from gamrl_ray.tasks.bleu.corpus import Pair
from gamrl_ray.tasks.bleu.translation import TextModel

BATCH, LR, CHECKS = 64, 5e-3, 10


def _batches(pairs: list[Pair], seed: int) -> Iterator[list[Pair]]:
    """Shuffled epochs for ever. A batch has pairs of about one length, so little is padding."""
    generator = random.Random(f"epochs {seed}")
    while True:
        ordered = sorted(pairs, key=lambda pair: len(pair[1]) * generator.uniform(0.9, 1.1))
        batches = [ordered[start : start + BATCH] for start in range(0, len(ordered), BATCH)]
        yield from generator.sample(batches, len(batches))


def pretrain(
    model: TextModel, pairs: list[Pair], validation: list[Pair], updates: int, seed: int
) -> TextModel:
    """The checkpoint with the best validation CE, under a warm-up and a linear decay."""
    network = model.network
    with global_stream(seed, "dropout"):
        fit = Fitting(network, Optimiser(network.parameters(), LR, clip=1.0))
        for batch in islice(_batches(pairs, seed), fit.counters.updates, updates):
            fit.pause()
            done = fit.counters.updates = fit.counters.updates + 1
            fit.optimiser.lr = LR * min(20 * done / updates, 1, 1.5 * (1 - (done - 1) / updates))
            network.train()
            outputs = model.references(batch)
            log_probs = network.score(outputs, sampled=False).sequences
            fit.optimiser.step(-log_probs.sum() / (outputs.lengths + 1).sum())
            if done == updates or done % math.ceil(updates / CHECKS) == 0:
                network.eval()
                fit.note(model.cross_entropy(validation))
    return TextModel(fit.best, model.subwords)
