"""Running a transformers model: a token at a time with its cache, or over whole sequences."""

import functools
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.models.pretrained.onednn import faster_products
from gamrl_ray.sequences.batch import PAD, Batch, Context


@dataclass
class Cursor:
    """The tokens so far, padded on the left with PAD, and the model's cache of them."""

    tokens: Tensor
    cache: Any = None

    def select(self, rows: Tensor) -> "Cursor":
        """This uses the cursor up, since transformers reorders a cache in place."""
        if self.cache is not None:
            self.cache.reorder_cache(rows)
        return Cursor(self.tokens[rows], self.cache)


@dataclass(frozen=True, eq=False)
class Causal:
    """Each call gives float32 logits, and the features that the output layer made them from."""

    model: Any
    # These take the place of the model's own.
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    # If not, as for a recurrent model that takes its mask otherwise, each step runs the prefix.
    uses_cache: bool = True

    def __deepcopy__(self, memo: object) -> "Causal":
        return self

    @property
    def embeddings(self) -> Tensor:
        """The output layer's, as `[token, unit]`."""
        weight: Tensor = self.model.get_output_embeddings().weight
        return weight

    def floats_a_cached_token(self) -> int:
        """With grouped-query attention, several heads share one key and one value."""
        config, width = self.model.config.get_text_config(), self.embeddings.shape[1]
        heads = getattr(config, "num_attention_heads", 1)
        each = getattr(config, "head_dim", None) or getattr(config, "hidden_size", width) // heads
        shared = getattr(config, "num_key_value_heads", None) or heads
        return int(2 * getattr(config, "num_hidden_layers", 1) * shared * each)

    @cached_property
    def working_bytes(self) -> int:
        return working_bytes(self.model.num_parameters() * self.model.dtype.itemsize)

    @property
    def _cache_name(self) -> str:
        """A model that brings its own code may still have the older name."""
        return "cache" if "cache" in _arguments(self.model.__class__) else "past_key_values"

    def _call(self, inputs: dict[str, Any], kept: int) -> tuple[Any, Tensor, Tensor]:
        """The model's output, with the logits and the features of the last `kept` places."""
        features: list[Tensor] = []
        layer = self.model.get_output_embeddings()
        with (
            layer.register_forward_pre_hook(lambda _, given: features.append(given[0])),
            faster_products(self.embeddings.device),
        ):
            if self.weights:
                output = torch.func.functional_call(self.model, dict(self.weights), (), inputs)
            else:
                output = self.model(**inputs)
        return output, output.logits[:, -kept:].float(), features[0][:, -kept:].float()

    def _run(self, tokens: Tensor, kept: int, cursor: Cursor | None) -> tuple[Tensor, Tensor]:
        """For the last `kept` of the tokens. A cursor's cache has all but one of them."""
        cache, mask = cursor and cursor.cache, (tokens != PAD).long()
        fresh, accepted = (
            slice(None if cache is None else -1, None),
            _arguments(self.model.__class__),
        )
        cache_name = self._cache_name
        optional = {
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, fresh],
            cache_name: cache,
            "logits_to_keep": kept,
        }
        inputs = {name: value for name, value in optional.items() if name in accepted}
        inputs |= {"input_ids": tokens[:, fresh].clamp(min=0), "attention_mask": mask}
        inputs["use_cache"] = cursor is not None and self.uses_cache and cache_name in accepted
        output, logits, features = self._call(inputs, kept)
        if cursor is not None:
            cursor.cache = getattr(output, cache_name) if inputs["use_cache"] else None
        return logits, features

    def begin(self, context: Context) -> tuple[Cursor, Tensor, Tensor]:
        """Each prompt runs once, however many sequences share it."""
        distinct, rows = context.index.unique(return_inverse=True)
        cursor = Cursor(_padded_left(context.inputs[distinct]))
        logits, features = self._run(cursor.tokens, 1, cursor)
        return cursor.select(rows), logits[rows, 0], features[rows, 0]

    def advance(self, cursor: Cursor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        cursor.tokens = torch.cat([cursor.tokens, tokens[:, None]], 1)
        logits, features = self._run(cursor.tokens, 1, cursor)
        return logits[:, 0], features[:, 0]

    def forced(self, batch: Batch, steps: int) -> tuple[Tensor, Tensor]:
        """Before each of a sequence's first `steps` tokens, as `[sequence, step, ...]`."""
        assert batch.context is not None
        prompts = _padded_left(batch.context.inputs[batch.context.index])
        own = batch.padded_to(steps - 1).tokens.clamp(min=0)
        return self._run(torch.cat([prompts, own], 1), steps, None)

    @torch.no_grad()
    def checked(self, name: str) -> "Causal":
        """A model that looks ahead or at padding, or a cache that we misuse, would go unnoticed."""
        tokens = torch.tensor([[1, 2, 0, 1], [PAD, 1, 2, 0]], device=self.embeddings.device)
        expected = self._run(tokens, 2, None)[0]

        def agree(first: Tensor, second: Tensor) -> bool:
            tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.2
            return bool((first.softmax(-1) - second.softmax(-1)).abs().sum(-1).max() < tolerance)

        require(
            agree(expected[0, 0], expected[1, 1]),
            f"{name} is not a causal language model that can mask its padding",
        )
        with suppress(RuntimeError, AttributeError):
            self._run(tokens[:, :-1], 1, cursor := Cursor(tokens[:, :-1]))
            rows = torch.tensor([1, 0, 1], device=tokens.device)
            if agree(self.advance(cursor.select(rows), tokens[rows, -1])[0], expected[rows, 1]):
                return self
        return replace(self, uses_cache=False)


def working_bytes(weight_bytes: int) -> int:
    """The room that sampling takes on a GPU for its cache and its logits."""
    return max(2**29, weight_bytes // 4)


@functools.cache
def _arguments(kind: Any) -> frozenset[str]:
    return frozenset(inspect.signature(kind.forward).parameters)


def _padded_left(prompts: Batch) -> Tensor:
    tokens = prompts.trimmed().tokens
    places = torch.arange(tokens.shape[1], device=tokens.device) + prompts.lengths[:, None]
    return tokens.gather(1, places % tokens.shape[1])
