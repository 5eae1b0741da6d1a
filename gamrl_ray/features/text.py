"""Features of a sequence's text, however its tokens split it."""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from torch import Tensor

from gamrl_ray.features import patterns
from gamrl_ray.features.automata import Automaton, matching
from gamrl_ray.features.calls import batched, values_of
from gamrl_ray.features.feature import Feature, Span, on_device_of, zero_to_one
from gamrl_ray.features.lifting import WORD_CHARACTERS, lifted, over_utf8, whole_word
from gamrl_ray.features.regular_expression import RegularExpression
from gamrl_ray.features.tokens import strands_pattern
from gamrl_ray.models.pretrained.classifier import Label
from gamrl_ray.models.pretrained.snapshots import Snapshot
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.vocabulary import Codec

LITERAL: dict[str, Callable[[str, str], float]] = {
    "contains": str.__contains__,
    "starts": str.startswith,
    "ends": str.endswith,
    "count": lambda text, part: len(re.findall(f"(?={re.escape(part)})", text)),
}


def word_pattern(word: str) -> re.Pattern[str]:
    return re.compile(f"(?<![{WORD_CHARACTERS}]){re.escape(word)}(?![{WORD_CHARACTERS}])")


def from_pattern(kind: str, argument: str, codec: Codec) -> Feature:
    def feature(
        values: Callable[[list[str]], Iterable[float]],
        over_bytes: Callable[[], Automaton] | None = None,
        span: Span | None = zero_to_one,
    ) -> Feature:
        return Feature(
            lambda batch: on_device_of(batch, list(values(codec.decode(batch)))),
            span,
            cache(lambda: _over_tokens(over_bytes(), codec)) if over_bytes else None,
        )

    if kind == "word":
        found = word_pattern(argument).search
        return feature(lambda texts: (bool(found(x)) for x in texts), partial(whole_word, argument))
    if kind == "fraction":
        return feature(lambda texts: (sum(y in argument for y in x) / (len(x) or 1) for x in texts))
    if kind in LITERAL:
        return feature(
            lambda texts: (LITERAL[kind](x, argument) for x in texts),
            partial(matching, [patterns.literal(argument.encode())], 256, kind),
            None if kind == "count" else zero_to_one,
        )
    expression = RegularExpression(argument if kind == "regex" else strands_pattern(kind, argument))
    return feature(expression.found_in, lambda: over_utf8(expression.automaton()))


def _over_tokens(over_bytes: Automaton, codec: Codec) -> Automaton:
    if codec.drops_first_space:
        over_bytes = over_bytes.skipping_first(ord(" "))
    return lifted(over_bytes, codec.piece_bytes)


def from_function(name: str, function: Callable[..., Any], codec: Codec) -> Feature:
    """The user's own. It gets the context's text too, if it has a second parameter."""

    def measure(batch: Batch) -> Tensor:
        values = values_of(name, function, codec.decode(batch), batch.context_texts())
        return on_device_of(batch, values)

    return Feature(measure, span=None)


def from_classifier(spec: str, model: Snapshot, label: str, codec: Codec) -> Feature:
    is_top_for = Label(model, label).is_top_for

    def measure(batch: Batch) -> Tensor:
        flags = batched(lambda texts: is_top_for(texts, batch.device))
        return from_function(spec, flags, codec).measure(batch)

    return Feature(measure)
