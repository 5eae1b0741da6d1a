"""BLEU, from sacrebleu."""

from collections.abc import Sequence
from typing import Literal

import regex
from sacrebleu.metrics.bleu import BLEU

from gamrl_ray.errors import UserError

Tokenizer = Literal[
    "13a", "intl", "zh", "char", "ja-mecab", "ko-mecab", "flores101", "flores200", "none"
]
UNSPACED_SCRIPTS = "Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"
UNSPACED = regex.compile("|".join(rf"\p{{{script}}}" for script in UNSPACED_SCRIPTS))
# Few words of those scripts are this long, so such tokens are unsplit phrases.
LONG_TOKEN = 5


class Bleu:
    def __init__(self, tokenizer: Tokenizer = "13a") -> None:
        self.tokenizer = tokenizer
        try:
            self._sentence = BLEU(effective_order=True, tokenize=tokenizer)
        except (RuntimeError, ImportError, OSError) as error:
            raise UserError(
                f"--bleu-tokenizer {tokenizer}: {' '.join(str(error).split())}"
            ) from None
        self._corpus = BLEU(force=True, tokenize=tokenizer, references=[["one reference"]])
        self.signature = str(self._corpus.get_signature())

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """MeCab's tagger cannot be sent to a worker."""
        return Bleu, (self.tokenizer,)

    def sentence(self, output: str, reference: str) -> float:
        """Smoothed, and scaled to lie between 0 and 1."""
        return float(self._sentence.sentence_score(output, [reference]).score) / 100

    def corpus(self, outputs: Sequence[str], references: Sequence[str]) -> float:
        return float(self._corpus.corpus_score(outputs, [references]).score)

    def doubts(self, references: Sequence[str]) -> list[str]:
        """A warning if these references need another tokenizer."""
        tokens = [token for text in references for token in self._corpus.tokenizer(text).split()]
        unspaced = [len(UNSPACED.findall(token)) for token in tokens]
        unsplit = sum(count for count in unspaced if count >= LONG_TOKEN) / sum(map(len, tokens))
        if unsplit > 0.15:
            return [
                f"the targets have no spaces between words, so BLEU with the tokenizer "
                f"{self.tokenizer} means little: give --bleu-tokenizer zh, ja-mecab or char"
            ]
        if not self.corpus(references, references):
            return [
                f"no target has four tokens under {self.tokenizer}, so even a perfect translation "
                "has a BLEU of 0: give --bleu-tokenizer char"
            ]
        return []
