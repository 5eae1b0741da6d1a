"""A translator that takes and gives text, in bounded chunks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from gamrl_ray.models.sampler import cross_entropy
from gamrl_ray.models.translator import Translator
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.tasks.bleu.corpus import Pair
from gamrl_ray.tasks.bleu.subwords import Subwords

CHUNK = 200


@dataclass(frozen=True)
class TextModel:
    network: Translator
    subwords: Subwords

    def tokens(self, sentences: Sequence[str]) -> Batch:
        return self.subwords.encode(sentences).to(self.network.device)

    def context(self, pairs: Sequence[Pair], times: int = 1) -> Context:
        sources, references = zip(*pairs, strict=True)
        return Context.each(self.tokens(sources), times, sources, references)

    def references(self, pairs: Sequence[Pair]) -> Batch:
        return Batch(self.tokens([target for _, target in pairs]).packed, self.context(pairs))

    def outputs(self, pairs: Sequence[Pair], generator: torch.Generator | None) -> Iterator[Batch]:
        """Samples, or without a generator the greedy outputs."""
        return (self.network.generate(self.context(x), generator)[0] for x in _chunks(pairs))

    def texts(self, batches: Iterable[Batch]) -> list[str]:
        return [text for batch in batches for text in self.subwords.decode(batch)]

    def translate(self, sources: Sequence[str], generator: torch.Generator | None) -> list[str]:
        return self.texts(self.outputs([(source, "") for source in sources], generator))

    @torch.no_grad()
    def cross_entropy(self, pairs: Sequence[Pair]) -> float:
        """Of the references, in nats a subword, the end token included."""
        batches = [self.references(chunk) for chunk in _chunks(pairs)]
        scores = torch.cat([self.network.score(each, sampled=False).sequences for each in batches])
        return cross_entropy(scores, Batch.concat(batches))

    @torch.no_grad()
    def entropy(self, pairs: Sequence[Pair], generator: torch.Generator) -> float:
        """Nats a sentence: each step's exact entropy, summed along one sample a source."""
        batches = self.outputs(pairs, generator)
        return sum(float(self.network.score(x).entropies.T.sum()) for x in batches) / len(pairs)


def _chunks(pairs: Sequence[Pair]) -> Iterator[Sequence[Pair]]:
    return (pairs[start : start + CHUNK] for start in range(0, len(pairs), CHUNK))
