"""BLEU, from sacrebleu."""

from collections.abc import Sequence

from sacrebleu.metrics.bleu import BLEU

_SENTENCE = BLEU(effective_order=True)


def sentence_bleu(output: str, reference: str) -> float:
    """Smoothed, and scaled to lie between 0 and 1."""
    return float(_SENTENCE.sentence_score(output, [reference]).score) / 100


def corpus_bleu(outputs: Sequence[str], references: Sequence[str]) -> float:
    return float(BLEU(force=True).corpus_score(outputs, [references]).score)


def signature() -> str:
    return str(BLEU(references=[["one reference"]]).get_signature())
