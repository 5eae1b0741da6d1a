"""Between a pretrained model's tokens and text."""

import functools
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import dropwhile, takewhile

from gamrl_ray.errors import require
from gamrl_ray.models.pretrained.chat import as_users_turn, is_tuned_for_chat
from gamrl_ray.models.pretrained.snapshots import Snapshot, library
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import shipped_folder

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, snapshot: Snapshot, starts_text: bool = False) -> None:
        """`starts_text` says that no text comes before a sample, as without a prompt."""
        self.name, self._own = snapshot.name, snapshot.load("AutoTokenizer")
        config = snapshot.load("AutoConfig").get_text_config()
        self.symbols: int = config.vocab_size
        self.has_encoder: bool = config.is_encoder_decoder
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        # A chat model ends its turn with a token that may not be its tokenizer's own end.
        ends = [self._own.eos_token_id, getattr(config, "eos_token_id", None)]
        if any(
            (folder / "generation_config.json").is_file()
            for folder in (snapshot.folder, shipped_folder(snapshot.revision))
        ):
            ends.append(snapshot.load("GenerationConfig").eos_token_id)
        listed = (x for each in ends for x in (each if isinstance(each, list) else [each]))
        self.ends = list(dict.fromkeys(x for x in listed if x is not None and x < self.symbols))
        require(self.ends, f"{self.name} has no end token")
        # Some tokenizers drop the space before a text's first token, so decoding starts earlier.
        self._anchor: list[int] = self._own.encode("a", add_special_tokens=False)
        require(self._anchor, f"{self.name} has no tokenizer")
        # SentencePiece marks a text's first word with a space too, which is no part of the text.
        is_marked = self._texts([self._anchor])[0].startswith(" ")
        self.drops_first_space = (starts_text or self.has_encoder) and is_marked

    @property
    def template(self) -> str:
        return str(self._own.chat_template or "")

    @cached_property
    def is_tuned_for_chat(self) -> bool:
        return is_tuned_for_chat(self._own, self.name, self.ends)

    def __len__(self) -> int:
        return self.symbols

    def _texts(self, rows: Sequence[list[int]]) -> list[str]:
        known = len(self._own)  # an output layer may be padded past the tokenizer
        anchor, *texts = self._own.batch_decode(
            [self._anchor + [token for token in row if token < known] for row in [[], *rows]],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        return [text[len(anchor) :] for text in texts]

    def decode(self, batch: Batch) -> list[str]:
        return [x.removeprefix(" " * self.drops_first_space) for x in self._texts(batch.rows())]

    def tokens_of(self, text: str) -> list[int]:
        """One of a text's many tokenisations."""
        return list(self._own.encode(text, add_special_tokens=False))

    @cached_property
    def pieces(self) -> list[str]:
        """What each token adds to a text. A part of a character shows as U+FFFD."""
        return self._texts([[token] for token in range(self.symbols)])

    @cached_property
    def piece_bytes(self) -> list[bytes]:
        spelled = library("transformers.convert_slow_tokenizer").bytes_to_unicode()
        byte_of = {character: byte for byte, character in spelled.items()}

        def exact(token: int, piece: str) -> bytes:
            name = self._own.convert_ids_to_tokens(token)
            if found := BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(found[1])
            is_byte_level = set(name) <= byte_of.keys()
            return bytes(byte_of[x] for x in name) if is_byte_level else piece.encode()

        return [exact(n, x) if "\ufffd" in x else x.encode() for n, x in enumerate(self.pieces)]

    def without_padding(self, row: list[int]) -> list[int]:
        """Of a prompt that was padded on the left. A padding token may also be the first of it."""
        fillers = {self._own.pad_token_id, *self.ends}
        own = list(dropwhile(fillers.__contains__, row))
        opening = list(takewhile(fillers.__contains__, self._prompt("a" * bool(own), False)))
        return (opening if len(own) < len(row) else []) + own

    def text_of(self, tokens: list[int]) -> str:
        return str(self._own.decode(tokens, skip_special_tokens=True))

    def prompts(self, texts: Sequence[str], chat: bool, length: int) -> Batch:
        rows = [self._prompt(text, chat) for text in texts]
        for text, row in zip(texts, rows, strict=True):
            longest = max(len(row), length + 2) if self.has_encoder else len(row) + length
            require(
                self.context is None or longest <= self.context,
                f"the prompt {text[:30]!r} has {len(row):,} token(s), and with --length {length} "
                f"that is past {self.name}'s context of {self.context}",
            )
        return Batch.of(rows)

    def _prompt(self, text: str, chat: bool) -> list[int]:
        """A last space is dropped, since it belongs to the next word's token."""
        if text and chat and self.template:
            return self.tokens_of(as_users_turn(self._own, text).rstrip(" "))
        start = self.ends[0] if self._own.bos_token_id is None else self._own.bos_token_id
        return list(self._own.encode(text.rstrip(" "), verbose=False)) or [start]


@functools.lru_cache(maxsize=4)
def tokenizer_of(snapshot: Snapshot, starts_text: bool = False) -> Tokenizer:
    return Tokenizer(snapshot, starts_text)
