"""Figures of a language model's texts: how they differ, and where a required word falls."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from gamrl_ray.evaluation.assessment import Assessment
from gamrl_ray.evaluation.diversity import distinct_ngrams, self_bleu
from gamrl_ray.evaluation.rewards import with_errors
from gamrl_ray.features.specs import fields_in
from gamrl_ray.features.text import word_pattern
from gamrl_ray.models.pretrained.tokenizer import Tokenizer
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch


def diversity(texts: list[str]) -> Point:
    words = [text.split() for text in texts]

    def shares(rows: Callable[[int], Tensor]) -> Point:
        kept = [words[row] for row in rows(len(words)).tolist()]
        return {f"distinct_{n}": distinct_ngrams(kept, n) for n in (1, 2, 3)}

    metrics = with_errors(shares)
    return metrics | {"distinct": len(set(texts)) / len(texts), "self_bleu": self_bleu(texts)}


def word_positions(specs: list[str], found: Assessment, tokenizer: Tokenizer) -> Point:
    """Where each `word:` begins, in tokens from 1, and how often that is the last token."""
    metrics, own, cover = {}, found.own, found.cover
    even = torch.ones(len(own), dtype=torch.float64)
    sources = {"policy": (own, even), "ebm": (cover.batch, cover.weights.cpu())}
    for spec in (each for each in specs if each.startswith("word:") and not fields_in(each)):
        for source, (batch, weights) in sources.items():
            places = torch.tensor(_places(spec.removeprefix("word:"), batch, tokenizer))
            if total := float(weights @ (places > 0).double()):
                is_last = (places == batch.lengths.cpu()) & (places > 0)
                metrics[f"position_{source}:{spec}"] = float(weights @ places.double()) / total
                metrics[f"last_{source}:{spec}"] = float(weights @ is_last.double()) / total
    return metrics


def _places(word: str, batch: Batch, tokenizer: Tokenizer) -> list[int]:
    """0 where it is absent."""
    places, pattern = [], word_pattern(word)
    for row, text in zip(batch.rows(), tokenizer.decode(batch), strict=True):
        match = pattern.search(text)
        start = len(text[: match.start()].encode()) if match else 0
        ends = accumulate(len(tokenizer.piece_bytes[token]) for token in row)
        places.append(min(1 + sum(end <= start for end in ends), len(row)) if match else 0)
    return places
