"""Padded batches, and the one place that knows how tokens are numbered and packed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

PAD = -1
# A network sees "ids": each token plus one. Padding then turns into id 0, the end token, which
# also serves as the first input.
END = 0
# These bound memory when sequences are long: the tokens in a piece that is worked on at once, in
# a sample that is kept, and in a round's draws.
PIECE_TOKENS, KEPT_TOKENS, DRAWN_TOKENS = 4_000_000, 20_000_000, 50_000_000


def packed_type(symbols: int) -> torch.dtype:
    """The smallest type that holds a vocabulary's tokens."""
    return next(x for x in (torch.int8, torch.int16, torch.int32) if symbols < torch.iinfo(x).max)


class Prompt(NamedTuple):
    text: str
    # The fields of its row that features use, as a JSON object, or nothing if they use none.
    fields: str = ""


@dataclass(frozen=True, eq=False)
class Context:
    """What sequences are conditioned on: sequence `i` belongs to `inputs[index[i]]`."""

    inputs: "Batch"
    index: Tensor
    # For each input: its text, which features may read, and in translation its reference.
    texts: Sequence[str] = ()
    references: Sequence[str] = ()
    # As in `Prompt`.
    fields: Sequence[str] = ()

    @classmethod
    def of(cls, inputs: "Batch", prompts: Sequence[Prompt]) -> "Context":
        """One sequence for each."""
        own = cls.each(inputs, 1, [each.text for each in prompts])
        return replace(own, fields=[each.fields for each in prompts])

    def prompt(self, index: int) -> Prompt:
        return Prompt(*(column[index] if column else "" for column in (self.texts, self.fields)))

    @classmethod
    def each(
        cls,
        inputs: "Batch",
        times: int = 1,
        texts: Sequence[str] = (),
        references: Sequence[str] = (),
    ) -> "Context":
        """`times` sequences for each input."""
        index = torch.arange(len(inputs), device=inputs.device).repeat_interleave(times)
        return cls(inputs, index, texts, references)

    @classmethod
    def concat(cls, contexts: Sequence["Context"]) -> "Context":
        """Where they all have the same inputs, the indices stay as they are."""
        first, indices = contexts[0], [each.index for each in contexts]
        if all(x.inputs is first.inputs or x._columns == first._columns for x in contexts):
            return replace(first, index=torch.cat(indices))
        offsets = accumulate((len(each.inputs) for each in contexts), initial=0)
        index = torch.cat([own + offset for own, offset in zip(indices, offsets, strict=False)])
        columns = ([*chain(*own)] for own in zip(*(x._columns for x in contexts), strict=True))
        return cls(Batch.concat([each.inputs for each in contexts]), index, *columns)

    @property
    def _columns(self) -> list[list[str]]:
        return [list(self.texts), list(self.references), list(self.fields)]

    def __getitem__(self, rows: Tensor | slice) -> "Context":
        return replace(self, index=self.index[rows])

    def first(self, inputs: int) -> "Context":
        """One sequence for each of the first few inputs."""
        own = Context.each(self.inputs[:inputs], 1, self.texts[:inputs])
        return replace(own, fields=self.fields[:inputs])

    def by_sequence(self, by_input: Sequence[str]) -> list[str]:
        return [by_input[each] for each in self.index.tolist()]


class Batch:
    """Sequences as `tokens[sequence, position]`: indices into the vocabulary, padded with -1."""

    def __init__(self, tokens: Tensor, context: Context | None = None) -> None:
        # In any integer type, so that large samples can be small.
        self.packed, self.context = tokens, context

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
        """Their contexts are kept if all have one."""
        width, context = max(batch.width for batch in batches), None
        contexts = [batch.context for batch in batches if batch.context]
        if len(contexts) == len(batches):
            context = Context.concat(contexts)
        return cls(torch.cat([batch.padded_to(width).packed for batch in batches]), context)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Batch":
        has_context = "context" in tensors
        context = Context(cls(tensors["inputs"]), tensors["context"]) if has_context else None
        return cls(tensors["tokens"], context)

    def tensors(self) -> dict[str, Tensor]:
        """For storing."""
        if (context := self.context) is None:
            return {"tokens": self.packed}
        return {"tokens": self.packed, "inputs": context.inputs.packed, "context": context.index}

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, rows: Tensor | slice) -> "Batch":
        context = self.context and self.context[rows]
        return Batch(self.packed[rows], context)

    def __repr__(self) -> str:
        return f"Batch(tokens={self.packed!r})"

    @property
    def tokens(self) -> Tensor:
        """In int64, which can index a table."""
        return self.packed.long()

    @property
    def width(self) -> int:
        return self.packed.shape[1]

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def mask(self) -> Tensor:
        """True at real tokens, False at padding."""
        return self.packed != PAD

    @cached_property
    def lengths(self) -> Tensor:
        return torch.cat([piece.mask.sum(1) for piece in self.pieces()])

    def context_texts(self) -> list[str]:
        """Of each sequence. An unconditional problem has a single context, which is empty."""
        context = self.context
        return context.by_sequence(context.texts) if context and context.texts else [""] * len(self)

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.packed.to(device), self.context)

    def pack(self, symbols: int) -> "Batch":
        return Batch(self.packed.to(packed_type(symbols)), self.context)

    def padded_to(self, width: int) -> "Batch":
        """Padded, or cut, to exactly this width."""
        if width == self.width:
            return self
        return Batch(pad(self.packed, (0, width - self.width), value=PAD), self.context)

    def trimmed(self) -> "Batch":
        return Batch(self.packed[:, : int(self.lengths.max()) if len(self) else 0], self.context)

    def chunks(self, size: int) -> Iterator["Batch"]:
        return (self[start : start + size] for start in range(0, max(len(self), 1), size))

    def pieces(self, width: int = 0) -> Iterator["Batch"]:
        """Chunks that are small enough to unpack, even when padded to `width`."""
        return self.chunks(max(1, PIECE_TOKENS // max(self.width, width, 1)))

    def rows(self) -> list[list[int]]:
        padded, lengths = self.packed.tolist(), self.lengths.tolist()
        return [row[:length] for row, length in zip(padded, lengths, strict=True)]

    def teacher_forcing(self) -> tuple[Tensor, Tensor, Tensor]:
        """Input ids, target ids and which steps count, each `[width + 1, sequence]`."""
        ids = pad(self.tokens.T + 1, (0, 0, 1, 1), value=END)
        counted = ids[:-1] != END
        counted[0] = True
        return ids[:-1], ids[1:], counted
