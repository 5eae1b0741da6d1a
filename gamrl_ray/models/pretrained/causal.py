"""Running a transformers model: a token at a time with its cache, or over whole sequences."""

import copy
import functools
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.models.pretrained.onednn import faster_products, lay_out_by_output
from gamrl_ray.models.pretrained.snapshots import Snapshot, library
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
        layers = getattr(self.model.config.get_text_config(), "num_hidden_layers", 1)
        return int(2 * layers * self.embeddings.shape[1])

    def _run(self, tokens: Tensor, kept: int, cursor: Cursor | None) -> tuple[Tensor, Tensor]:
        """For the last `kept` of the tokens. A cursor's cache has all but one of them."""
        cache, mask = cursor and cursor.cache, (tokens != PAD).long()
        fresh, accepted = (
            slice(None if cache is None else -1, None),
            _arguments(self.model.__class__),
        )
        # A model that brings its own code may still have the older name.
        cache_name = "cache" if "cache" in accepted else "past_key_values"
        optional = {
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, fresh],
            cache_name: cache,
            "logits_to_keep": kept,
        }
        inputs = {name: value for name, value in optional.items() if name in accepted}
        inputs |= {"input_ids": tokens[:, fresh].clamp(min=0), "attention_mask": mask}
        inputs["use_cache"] = cursor is not None and self.uses_cache and cache_name in accepted
        features: list[Tensor] = []
        layer = self.model.get_output_embeddings()
        with (
            layer.register_forward_pre_hook(lambda _, given: features.append(given[0])),
            faster_products(tokens.device),
        ):
            if self.weights:
                output = torch.func.functional_call(self.model, dict(self.weights), (), inputs)
            else:
                output = self.model(**inputs)
        if cursor is not None:
            cursor.cache = getattr(output, cache_name) if inputs["use_cache"] else None
        return output.logits[:, -kept:].float(), features[0][:, -kept:].float()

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


@functools.cache
def _arguments(kind: Any) -> frozenset[str]:
    return frozenset(inspect.signature(kind.forward).parameters)


def _padded_left(prompts: Batch) -> Tensor:
    tokens = prompts.trimmed().tokens
    places = torch.arange(tokens.shape[1], device=tokens.device) + prompts.lengths[:, None]
    return tokens.gather(1, places % tokens.shape[1])


@functools.cache
def parameter_count(snapshot: Snapshot) -> int:
    config, auto = snapshot.load("AutoConfig"), library("transformers").AutoModelForCausalLM
    require(
        snapshot.access.remote_code
        or type(config) in library("transformers").MODEL_FOR_CAUSAL_LM_MAPPING,
        f"{snapshot.name} is not a causal language model, but a {config.model_type}",
    )
    with torch.device("meta"):
        empty = auto.from_config(config, trust_remote_code=snapshot.access.remote_code)
    return int(empty.num_parameters())


def activations_a_token(snapshot: Snapshot) -> int:
    """Roughly how many floats a backward pass needs of each token: its blocks', and the logits."""
    config = snapshot.load("AutoConfig").get_text_config()
    width, layers = config.hidden_size, getattr(config, "num_hidden_layers", 1)
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    return int(layers * (12 * width + 5 * inner) + 3 * config.vocab_size)


@functools.lru_cache(maxsize=1)
def _loaded(snapshot: Snapshot, device: torch.device, dtype: torch.dtype) -> Causal:
    """Once for all of a worker's trials."""
    model = snapshot.load_model("AutoModelForCausalLM", dtype=dtype).to(device)
    if dtype != torch.float32:  # GPT-2's logits are near -100, where bfloat16 steps by 0.5
        layer = copy.deepcopy(model.get_output_embeddings()).float()
        layer.register_forward_pre_hook(lambda _, given: given[0].float())
        model.set_output_embeddings(layer)
    lay_out_by_output(model)
    return Causal(model).checked(snapshot.name)


def load_within_memory(
    snapshot: Snapshot, device: torch.device, dtype: torch.dtype, copies: int = 1
) -> Causal:
    """`copies` is how many times over the caller will hold the weights."""
    needed, there = copies * parameter_count(snapshot) * dtype.itemsize, memory_of(device)
    require(
        needed < there,
        f"{snapshot.name} would take {needed / 1e9:,.1f} GB, and the {device.type.upper()} has "
        f"{there / 1e9:,.1f}: try --policy twisted --precision bfloat16, or a smaller model",
    )
    return _loaded(snapshot, device, dtype)


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[1]
    return int(library("psutil").virtual_memory().total)
