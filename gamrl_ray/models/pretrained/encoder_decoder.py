"""An encoder-decoder, such as T5: its encoder reads the prompt, and its decoder is the prior."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.models.pretrained.causal import Causal, Cursor
from gamrl_ray.sequences.batch import Batch, Context


@dataclass
class SourceCursor(Cursor):
    """Its tokens are the decoder's."""

    encoded: Tensor = torch.empty(0)
    mask: Tensor = torch.empty(0)

    def select(self, rows: Tensor) -> "SourceCursor":
        own = super().select(rows)
        return SourceCursor(own.tokens, own.cache, self.encoded[rows], self.mask[rows])


class EncoderDecoder(Causal):
    @property
    def _opening(self) -> list[int]:
        """What `generate` starts the decoder with. Some models force a language's token too."""
        config = self.model.generation_config
        return [
            x for x in (config.decoder_start_token_id, config.forced_bos_token_id) if x is not None
        ]

    def _inputs(self, sources: Batch, own: Tensor) -> dict[str, Any]:
        opening = own.new_tensor(self._opening).expand(len(own), -1)
        return {
            "input_ids": sources.tokens.clamp(min=0),
            "attention_mask": sources.mask.long(),
            "decoder_input_ids": torch.cat([opening, own], 1),
        }

    def begin(self, context: Context) -> tuple[Cursor, Tensor, Tensor]:
        distinct, rows = context.index.unique(return_inverse=True)
        inputs = self._inputs(
            context.inputs[distinct].trimmed(), distinct.new_empty(len(distinct), 0)
        )
        output, logits, features = self._call(inputs | {"use_cache": True}, 1)
        source = output.encoder_last_hidden_state, inputs["attention_mask"]
        cursor = SourceCursor(inputs["decoder_input_ids"], output[self._cache_name], *source)
        return cursor.select(rows), logits[rows, 0], features[rows, 0]

    def advance(self, cursor: Cursor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(cursor, SourceCursor)
        cursor.tokens = torch.cat([cursor.tokens, tokens[:, None]], 1)
        source = {"encoder_outputs": (cursor.encoded,), "attention_mask": cursor.mask}
        own = {"decoder_input_ids": tokens[:, None], self._cache_name: cursor.cache}
        output, logits, features = self._call(source | own | {"use_cache": True}, 1)
        cursor.cache = output[self._cache_name]
        return logits[:, 0], features[:, 0]

    def forced(self, batch: Batch, steps: int) -> tuple[Tensor, Tensor]:
        assert batch.context is not None
        sources = batch.context.inputs[batch.context.index].trimmed()
        inputs = self._inputs(sources, batch.padded_to(steps - 1).tokens.clamp(min=0))
        return self._call(inputs | {"use_cache": False}, steps)[1:]

    def checked(self, name: str) -> Causal:
        starts = self.model.generation_config.decoder_start_token_id
        require(starts is not None, f"{name} does not say which token starts its decoder")
        return self
