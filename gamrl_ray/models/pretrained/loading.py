"""Loading a language model, once for each process, if it fits into memory."""

import copy
import functools

import torch

from gamrl_ray.errors import require
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.encoder_decoder import EncoderDecoder
from gamrl_ray.models.pretrained.onednn import lay_out_by_output
from gamrl_ray.models.pretrained.snapshots import Snapshot, library


def auto_class(snapshot: Snapshot) -> str:
    has_encoder = snapshot.load("AutoConfig").is_encoder_decoder
    return "AutoModelForSeq2SeqLM" if has_encoder else "AutoModelForCausalLM"


@functools.cache
def parameter_count(snapshot: Snapshot) -> int:
    config, transformers = snapshot.load("AutoConfig"), library("transformers")
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder:
        known = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    require(
        snapshot.access.remote_code or type(config) in known,
        f"{snapshot.name} is not a causal language model or an encoder-decoder of text, but a "
        f"{config.model_type}",
    )
    auto = getattr(transformers, auto_class(snapshot))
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
    model = snapshot.load_model(auto_class(snapshot), dtype=dtype).to(device)
    if dtype != torch.float32:  # GPT-2's logits are near -100, where bfloat16 steps by 0.5
        layer = copy.deepcopy(model.get_output_embeddings()).float()
        layer.register_forward_pre_hook(lambda _, given: given[0].float())
        model.set_output_embeddings(layer)
    lay_out_by_output(model)
    kind = EncoderDecoder if model.config.is_encoder_decoder else Causal
    return kind(model).checked(snapshot.name)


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
