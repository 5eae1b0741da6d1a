"""A translator that takes and gives text, in bounded chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray.models.translator import Context, Translator
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.tasks.bleu.corpus import Pair
from gamrl_ray.tasks.bleu.subwords import Subwords

CHUNK = 200


@dataclass(frozen=True)
class TextModel:
    network: Translator
    subwords: Subwords

    def tokens(self, sentences: Sequence[str]) -> Batch:
        return self.subwords.encode(sentences).to(self.network.device)

    def encode(self, sources: Sequence[str]) -> Context:
        return self.network.encode(self.tokens(sources))

    def _chunks(self, sources: Sequence[str]) -> Iterator[tuple[slice, Context]]:
        for start in range(0, len(sources), CHUNK):
            rows = slice(start, start + CHUNK)
            yield rows, self.encode(sources[rows])

    @torch.no_grad()
    def translate(self, sources: Sequence[str], generator: torch.Generator | None) -> list[str]:
        """Samples, or without a generator the greedy outputs."""
        batches = (
            self.network.generate(context, generator) for _, context in self._chunks(sources)
        )
        return [text for batch in batches for text in self.subwords.decode(batch)]

    @torch.no_grad()
    def log_prob(self, pairs: Sequence[Pair]) -> Tensor:
        sources, targets = zip(*pairs, strict=True)
        return torch.cat(
            [
                self.network.log_prob(context, self.tokens(targets[rows]), sampled=False).double()
                for rows, context in self._chunks(sources)
            ]
        )

    def cross_entropy(self, pairs: Sequence[Pair]) -> float:
        """Of the references, in nats a subword, the end token included."""
        lengths = self.tokens([target for _, target in pairs]).lengths
        return -float(self.log_prob(pairs).sum() / (lengths + 1).sum())

    @torch.no_grad()
    def entropy(self, sources: Sequence[str], generator: torch.Generator) -> float:
        """Nats a sentence: each step's exact entropy, summed along one sample a source."""
        total = 0.0
        for _, context in self._chunks(sources):
            outputs = self.network.generate(context, generator)
            total += float(self.network.steps(context, outputs, with_entropy=True)[1].sum())
        return total / len(sources)
