"""How much samples differ from one another."""

from collections.abc import Hashable, Sequence
from statistics import fmean

# Self-BLEU takes quadratic time, and rises with the number of texts.
SELF_BLEU_TEXTS = 100


def distinct_ngrams(rows: Sequence[Sequence[Hashable]], n: int) -> float:
    """The share of all the samples' n-grams that are distinct (Li et al. 2016)."""
    grams = [tuple(row[at : at + n]) for row in rows for at in range(len(row) - n + 1)]
    return len(set(grams)) / max(len(grams), 1)


def self_bleu(texts: Sequence[str]) -> float:
    """Each text's mean BLEU against the others, from 0 to 100 (Zhu et al. 2018)."""
    from sacrebleu.metrics.bleu import BLEU

    bleu, texts = BLEU(effective_order=True), list(texts[:SELF_BLEU_TEXTS])
    return fmean(
        bleu.sentence_score(text, texts[:n] + texts[n + 1 :]).score for n, text in enumerate(texts)
    )
