"""Writing a fine-tuned policy so that it loads without this package."""

import tempfile
import warnings
from pathlib import Path

import torch

from gamrl_ray.errors import UserError, require
from gamrl_ray.models.pretrained.loading import auto_class
from gamrl_ray.models.pretrained.snapshots import library
from gamrl_ray.models.pretrained.tuned import LmTuned, lora_config
from gamrl_ray.tasks.lm.stored import StoredLm

NO_WEIGHTS = (
    "a twist is no set of weights that transformers could load: give run.logits_processor() to "
    "generate, or train with --policy lora"
)


def export(lm: StoredLm, out: Path, merge: bool) -> str:
    """Says what was written. The folder appears whole, or not at all."""
    if not isinstance(policy := lm.trained, LmTuned):
        raise UserError(NO_WEIGHTS)
    is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(is_free, f"{out} is not an empty folder: choose another")
    snapshot = lm.resources.models[lm.info["model"]]
    model = snapshot.load_model(auto_class(snapshot), dtype=torch.float32)
    model.name_or_path, adapted = snapshot.name, None
    if policy.lora_rank is not None:
        is_on_hub = not Path(snapshot.name).is_absolute()
        kind = "SEQ_2_SEQ_LM" if lm.tokenizer.has_encoder else "CAUSAL_LM"
        config = lora_config(
            policy.lora_rank, task_type=kind, revision=snapshot.revision if is_on_hub else None
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
            adapted = library("peft").get_peft_model(model, config)
    for name, weight in zip(policy.names, policy.weights, strict=True):
        model.get_parameter(name).data.copy_(weight)
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.absolute().parent) as scratch:
            folder = Path(scratch, "model")
            if adapted is not None and not merge:
                adapted.save_pretrained(folder, save_embedding_layers=False)
            else:
                (model if adapted is None else adapted.merge_and_unload()).save_pretrained(folder)
            snapshot.load("AutoTokenizer").save_pretrained(folder)
            folder.replace(out)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from None
    return "a whole model" if adapted is None or merge else f"a peft adapter for {snapshot.name}"
