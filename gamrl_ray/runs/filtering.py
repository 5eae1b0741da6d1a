"""Keeping the samples that are unique or novel, and the figures of all that were drawn."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import torch

from gamrl_ray import progress
from gamrl_ray.evaluation.diversity import distinct_ngrams
from gamrl_ray.features.feature import Feature
from gamrl_ray.sequences.batch import Batch

# Distinct n-grams fall with the number of samples, so they are counted in this many.
DIVERSITY_SAMPLES, DIVERSITY_ORDER = 1000, 4


@dataclass
class SampleFilter:
    unique: bool
    novel: bool
    requirements: dict[str, Feature]
    # Gives None for a text that is not valid, such as a broken SMILES.
    canonical: Callable[[str], Hashable] = str
    # The forms of the data file's sequences.
    known: set[Hashable] | None = None
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    _seen: set[Hashable] = field(default_factory=set)
    _rows: list[list[int]] = field(default_factory=list)

    def know(self, texts: Iterable[str]) -> None:
        self.known = set()
        for number, text in enumerate(texts):
            self.known.add(self.canonical(text))
            progress.note(f"read {number:,} of the file's sequences")

    def kept(self, batch: Batch, texts: list[str], most: int) -> Batch:
        """It looks no further than the last sample that it keeps."""
        rows, looked = list[int](), 0
        for row, text in enumerate(texts):
            if len(rows) == most:
                break
            looked += 1
            if reason := self._reason(self.canonical(text)):
                self.dropped[reason] += 1
            else:
                rows.append(row)
        drawn = batch[:looked]
        self.counts["drawn"] += looked
        self._rows += drawn[: DIVERSITY_SAMPLES - len(self._rows)].rows()
        for spec, feature in self.requirements.items():
            self.counts[f"meet {spec}"] += int((feature.measure(drawn) != 0).sum())
        return batch[torch.tensor(rows, dtype=torch.long, device=batch.device)]

    def _reason(self, form: Hashable) -> str | None:
        if form is None:
            return "not valid" if self.unique or self.novel else None
        is_unique, is_novel = form not in self._seen, form not in (self.known or ())
        self._seen.add(form)
        self.counts.update(valid=1, unique=is_unique, novel=is_novel)
        if self.novel and not is_novel:
            return "in the file"
        return "repeated" if self.unique and not is_unique else None

    def figures(self) -> dict[str, float]:
        """Shares of all that was drawn. Uniqueness and novelty are shares of the valid ones."""
        drawn, valid = max(self.counts["drawn"], 1), max(self.counts["valid"], 1)
        figures = {} if self.canonical is str else {"valid": self.counts["valid"] / drawn}
        figures["unique"] = self.counts["unique"] / valid
        if self.known is not None:
            figures["novel"] = self.counts["novel"] / valid
        figures |= {f"meet {x}": self.counts[f"meet {x}"] / drawn for x in self.requirements}
        if any(len(row) >= DIVERSITY_ORDER for row in self._rows):
            name = f"diversity, as distinct {DIVERSITY_ORDER}-grams"
            figures[name] = distinct_ngrams(self._rows, DIVERSITY_ORDER)
        return figures
