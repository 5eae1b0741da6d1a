"""A Hugging Face classifier or reward model, as a flag or a score of texts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.models.pretrained.chat import as_exchange
from gamrl_ray.models.pretrained.onednn import faster_products
from gamrl_ray.models.pretrained.snapshots import Snapshot

TEXTS_AT_ONCE = 64


@functools.lru_cache(maxsize=4)
def _loaded(snapshot: Snapshot, device: torch.device) -> tuple[Any, Any]:
    model = snapshot.load_model("AutoModelForSequenceClassification", dtype=torch.float32)
    return snapshot.load("AutoTokenizer"), model.to(device)


class Classifier:
    def __init__(self, snapshot: Snapshot, label: str, needs_labels: bool = False) -> None:
        """A model with a single output needs no `label`."""
        config = snapshot.load("AutoConfig")
        labels, self.is_scalar = config.id2label, len(config.id2label) == 1
        numbers = [n for n, name in labels.items() if name.casefold() == label.casefold()]
        require(
            not (self.is_scalar and needs_labels), f"{snapshot.name} gives a score, and no label"
        )
        require(
            numbers or self.is_scalar,
            f"{snapshot.name} has the labels {', '.join(labels.values())}",
        )
        self.snapshot, self.number = snapshot, (numbers or [0])[0]
        self.kind = "regression" if self.is_scalar else config.problem_type
        self.is_scalar = self.kind == "regression"

    @torch.no_grad()
    def _logits(self, texts: Sequence[str], device: torch.device, **options: Any) -> Tensor:
        tokenizer, model = _loaded(self.snapshot, device)
        tokenizer.truncation_side = options.pop("truncation_side")
        size, parts = TEXTS_AT_ONCE if tokenizer.pad_token else 1, []
        by_length = torch.tensor([len(each) for each in texts]).argsort(
            stable=True
        )  # for less padding
        for rows in by_length.split(size):
            part = [texts[row] for row in rows.tolist()]
            inputs = tokenizer(
                part, padding=size > 1, truncation=True, return_tensors="pt", **options
            )
            with faster_products(device):
                parts.append(model(**inputs.to(device)).logits.double().cpu())
        return torch.cat(parts)[by_length.argsort()]

    def is_top_for(self, texts: Sequence[str], device: torch.device) -> list[float]:
        tops = self._logits(texts, device, truncation_side="right").argmax(1)
        return (tops == self.number).double().tolist()

    def scores(
        self, texts: Sequence[str], prompts: Sequence[str], continues: bool, device: torch.device
    ) -> list[float]:
        """The label's probability, or a reward model's own number."""
        tokenizer, pairs = _loaded(self.snapshot, device)[0], zip(prompts, texts, strict=True)
        if is_chat := bool(tokenizer.chat_template):
            whole = [as_exchange(tokenizer, *pair) for pair in pairs]
        else:
            whole = [x.rstrip(" ") + "\n" * bool(x and not continues) + text for x, text in pairs]
        # What is too long loses the prompt's start, since the sample must stay in view.
        logits = self._logits(whole, device, truncation_side="left", add_special_tokens=not is_chat)
        if not self.is_scalar:
            logits = (
                logits.sigmoid() if self.kind == "multi_label_classification" else logits.softmax(1)
            )
        return logits[:, self.number].tolist()
