"""Subwords that source and target share."""

import io
from collections.abc import Iterable, Sequence

import numpy as np
import sentencepiece

from gamrl_ray.errors import UserError
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle


class Subwords:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model, num_threads=1)

    @classmethod
    def learn(cls, sentences: Iterable[str], most: int) -> "Subwords":
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type="bpe",
                vocab_size=most,
                hard_vocab_limit=False,
                character_coverage=1.0,
                normalization_rule_name="identity",
                max_sentence_length=10_000,
                split_digits=True,
                bos_id=-1,
                eos_id=-1,
                num_threads=1,
                minloglevel=2,
            )
        except RuntimeError:
            raise UserError(f"--subwords {most} is fewer than the text's characters") from None
        return cls(model.getvalue())

    def __len__(self) -> int:
        return len(self._processor)

    def encode(self, sentences: Sequence[str]) -> Batch:
        return Batch.of([self._processor.encode(sentence) for sentence in sentences])

    def decode(self, batch: Batch) -> list[str]:
        return [self._processor.decode(row) if row else "" for row in batch.rows()]

    def store(self, bundle: Bundle) -> None:
        bundle.add("subwords", {"model": np.frombuffer(self.model, dtype=np.uint8)})

    @classmethod
    def restore(cls, bundle: Bundle) -> "Subwords":
        return cls(bundle.group("subwords")["model"].tobytes())
