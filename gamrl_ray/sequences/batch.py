"""Padded batches, and the one place that knows how padding and the end token are numbered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

PAD = -1
# A network sees "ids": each token plus one. Padding then turns into id 0, the end token, which
# also serves as the first input.
END = 0


@dataclass(frozen=True, eq=False)
class Batch:
    """Sequences as `tokens[sequence, position]`: indices into the vocabulary, padded with -1."""

    tokens: Tensor

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Batch":
        tokens = np.full((len(rows), max(map(len, rows), default=0)), PAD, dtype=np.int64)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        return cls(torch.from_numpy(tokens))

    @classmethod
    def from_ids(cls, ids: Tensor) -> "Batch":
        """From `ids[position, sequence]`, where nothing but END follows an END."""
        return cls((ids - 1).T)

    @classmethod
    def concat(cls, batches: Sequence["Batch"]) -> "Batch":
        width = max(batch.width for batch in batches)
        return cls(torch.cat([batch.padded_to(width).tokens for batch in batches]))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Tensor | slice) -> "Batch":
        return Batch(self.tokens[rows])

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    @cached_property
    def mask(self) -> Tensor:
        """True at real tokens, False at padding."""
        return self.tokens != PAD

    @cached_property
    def lengths(self) -> Tensor:
        return self.mask.sum(1)

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.tokens.to(device))

    def padded_to(self, width: int) -> "Batch":
        """Padded, or cut, to exactly this width."""
        if width == self.width:
            return self
        return Batch(pad(self.tokens, (0, width - self.width), value=PAD))

    def trimmed(self) -> "Batch":
        return Batch(self.tokens[:, : int(self.lengths.max()) if len(self) else 0])

    def chunks(self, size: int) -> Iterator["Batch"]:
        return (self[start : start + size] for start in range(0, max(len(self), 1), size))

    def rows(self) -> list[list[int]]:
        padded, lengths = self.tokens.tolist(), self.lengths.tolist()
        return [row[:length] for row, length in zip(padded, lengths, strict=True)]

    def teacher_forcing(self) -> tuple[Tensor, Tensor, Tensor]:
        """Input ids, target ids and which steps count, each `[width + 1, sequence]`."""
        ids = pad(self.tokens.T + 1, (0, 0, 1, 1), value=END)
        counted = ids[:-1] != END
        counted[0] = True
        return ids[:-1], ids[1:], counted
