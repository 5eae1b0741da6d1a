"""A Hugging Face classifier's label, as a flag on texts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gamrl_ray.errors import require
from gamrl_ray.models.pretrained.onednn import faster_products
from gamrl_ray.models.pretrained.snapshots import Snapshot

TEXTS_AT_ONCE = 64


@functools.lru_cache(maxsize=4)
def _loaded(snapshot: Snapshot, device: torch.device) -> tuple[Any, Any]:
    model = snapshot.load_model("AutoModelForSequenceClassification", dtype=torch.float32)
    return snapshot.load("AutoTokenizer"), model.to(device)


class Label:
    def __init__(self, snapshot: Snapshot, label: str) -> None:
        labels = snapshot.load("AutoConfig").id2label
        numbers = [n for n, name in labels.items() if name.casefold() == label.casefold()]
        require(len(labels) > 1, f"{snapshot.name} gives a score, and no label")
        require(numbers, f"{snapshot.name} has the labels {', '.join(labels.values())}")
        self.snapshot, self.number = snapshot, numbers[0]

    @torch.no_grad()
    def is_top_for(self, texts: Sequence[str], device: torch.device) -> list[float]:
        tokenizer, model = _loaded(self.snapshot, device)
        size, flags = TEXTS_AT_ONCE if tokenizer.pad_token else 1, dict[str, float]()
        by_length = sorted(texts, key=len)  # for less padding
        for start in range(0, len(texts), size):
            part = by_length[start : start + size]
            inputs = tokenizer(part, padding=size > 1, truncation=True, return_tensors="pt")
            with faster_products(device):
                tops = model(**inputs.to(device)).logits.argmax(1)
            flags |= dict(zip(part, (tops == self.number).double().tolist(), strict=True))
        return [flags[text] for text in texts]
