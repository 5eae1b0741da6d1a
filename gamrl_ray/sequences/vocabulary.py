"""The mapping between text and tokens."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal, Protocol

from gamrl_ray.errors import UserError, require
from gamrl_ray.sequences.batch import Batch

Unit = Literal["characters", "words", "smiles"]
# An atom in brackets, a halogen of two letters, a ring's number past 9, or one character.
SMILES_TOKEN = re.compile(r"\[[^\[\]]*\]|Br|Cl|%\d\d|.", re.DOTALL)
MAX_SYMBOLS = 20_000
MAX_LENGTH = 10_000


def tokenise(text: str, unit: Unit) -> Sequence[str]:
    if unit == "smiles":
        return SMILES_TOKEN.findall(text)
    return text.split() if unit == "words" else text


class Codec(Protocol):
    """Between tokens and text: a vocabulary of the user's, or a pretrained model's tokenizer."""

    # Whether the space that a first token starts with is left out of the text.
    drops_first_space: bool

    @property
    def piece_bytes(self) -> list[bytes]:
        """What each token adds to a text, in UTF-8."""

    def decode(self, batch: Batch) -> list[str]: ...

    def tokens_of(self, text: str) -> list[int]: ...

    def __len__(self) -> int: ...

    def __hash__(self) -> int: ...


class Vocabulary:
    """Symbols in order: token `i` is `symbols[i]`. Words are joined by single spaces."""

    def __init__(self, symbols: Iterable[str], unit: Unit = "characters") -> None:
        self.symbols = tuple(symbols)
        self.unit, self.separator = unit, " " * (unit == "words")
        self.drops_first_space = bool(self.separator)
        self.index = {symbol: token for token, symbol in enumerate(self.symbols)}
        require(self.symbols, "the vocabulary is empty")
        require(len(self.index) == len(self.symbols), "the vocabulary repeats a symbol")
        require(
            len(self) <= MAX_SYMBOLS,
            f"the vocabulary has {len(self):,} symbols, and the limit is {MAX_SYMBOLS:,}",
        )
        for symbol in self.symbols:
            require(
                list(tokenise(symbol, unit)) == [symbol],
                f"the symbol {symbol!r} is not one token when tokens are {unit}",
            )

    @classmethod
    def covering(cls, texts: Iterable[str], unit: Unit) -> "Vocabulary":
        symbols: set[str] = set()
        for text in texts:
            symbols.update(tokenise(text, unit))
        return cls(sorted(symbols), unit)

    def __len__(self) -> int:
        return len(self.symbols)

    @property
    def piece_bytes(self) -> list[bytes]:
        return [(self.separator + symbol).encode() for symbol in self.symbols]

    def tokens_of(self, text: str) -> list[int]:
        try:
            return [self.index[symbol] for symbol in tokenise(text, self.unit)]
        except KeyError as unknown:
            raise UserError(f"the token {unknown} is not in the vocabulary") from None

    def encode(self, texts: Iterable[str]) -> Batch:
        pieces, remaining = [Batch.of([]).pack(len(self))], iter(texts)
        while rows := [self.tokens_of(text) for text in islice(remaining, 500)]:
            pieces.append(Batch.of(rows).pack(len(self)))
        return Batch.concat(pieces)

    def decode(self, batch: Batch) -> list[str]:
        rows = (row for piece in batch.pieces() for row in piece.rows())
        return [self.separator.join([self.symbols[token] for token in row]) for row in rows]
