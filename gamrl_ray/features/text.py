"""Features of a sequence's text, however its tokens split it."""

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any

from torch import Tensor

from gamrl_ray.errors import UserError, require
from gamrl_ray.features import patterns
from gamrl_ray.features.automata import Automaton, matching
from gamrl_ray.features.calls import batched, values_of
from gamrl_ray.features.feature import Feature, Span, all_of, by_prompt, on_device_of, zero_to_one
from gamrl_ray.features.lifting import WORD_CHARACTERS, lifted, over_utf8, whole_words
from gamrl_ray.features.regular_expression import RegularExpression
from gamrl_ray.features.tokens import strands_pattern
from gamrl_ray.models.pretrained.classifier import Classifier
from gamrl_ray.models.pretrained.snapshots import Snapshot
from gamrl_ray.sequences.batch import Batch, Prompt
from gamrl_ray.sequences.vocabulary import Codec

# Rows of a file share many of their words, and an automaton takes a while to build.
KEPT_FEATURES = 512
LITERAL: dict[str, Callable[[str, str], float]] = {
    "contains": str.__contains__,
    "starts": str.startswith,
    "ends": str.endswith,
    "count": lambda text, part: len(re.findall(f"(?={re.escape(part)})", text)),
}


def word_pattern(*words: str) -> re.Pattern[str]:
    either = "|".join(map(re.escape, words))
    return re.compile(f"(?<![{WORD_CHARACTERS}])(?:{either})(?![{WORD_CHARACTERS}])")


def _of_texts(
    codec: Codec,
    values: Callable[[list[str]], Iterable[float]],
    over_bytes: Callable[[], Automaton] | None = None,
    span: Span | None = zero_to_one,
) -> Feature:
    return Feature(
        lambda batch: on_device_of(batch, list(values(codec.decode(batch)))),
        span,
        cache(lambda: _over_tokens(over_bytes(), codec)) if over_bytes else None,
    )


@lru_cache(maxsize=KEPT_FEATURES)
def from_words(words: tuple[str, ...], codec: Codec) -> Feature:
    """Whether a text has any of them."""
    require(words and all(words), "it has no word, or an empty one")
    found = word_pattern(*words).search
    return _of_texts(
        codec, lambda texts: (bool(found(x)) for x in texts), partial(whole_words, words)
    )


def from_schema(schema: str, codec: Codec) -> Feature:
    """Whether the whole text is JSON of this schema. It may have a space before it."""
    from outlines_core.json_schema import build_regex_from_schema

    try:
        pattern = build_regex_from_schema(schema)
    except (ValueError, TypeError) as error:
        raise UserError(
            f"its schema cannot be used: {' '.join(str(error).split())[:200]}"
        ) from None
    return from_pattern("regex", rf"(?a)\A ?(?:{pattern})\Z", codec)


def from_copies(pattern: str, codec: Codec) -> Feature:
    """Whether the text has, as a whole word, everything that the pattern finds in the prompt."""
    expression = RegularExpression(pattern)

    def for_prompt(prompt: Prompt) -> Feature:
        found = dict.fromkeys(filter(None, expression.all_in(prompt.text)))
        return all_of([from_words((each,), codec) for each in found], len(codec))

    return by_prompt(for_prompt)


@lru_cache(maxsize=KEPT_FEATURES)
def from_pattern(kind: str, argument: str, codec: Codec) -> Feature:
    feature = partial(_of_texts, codec)
    if kind == "word":
        return from_words((argument,), codec)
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
    is_top_for = Classifier(model, label, needs_labels=True).is_top_for

    def measure(batch: Batch) -> Tensor:
        flags = batched(lambda texts: is_top_for(texts, batch.device))
        return from_function(spec, flags, codec).measure(batch)

    return Feature(measure)


def from_score(spec: str, model: Snapshot, label: str, codec: Codec, continues: bool) -> Feature:
    """Of the prompt and the text together. `continues` says that the two are one running text."""
    classifier = Classifier(model, label)

    def measure(batch: Batch) -> Tensor:
        scores = batched(
            lambda texts, prompts: classifier.scores(texts, prompts, continues, batch.device)
        )
        return from_function(spec, scores, codec).measure(batch)

    return Feature(measure, None if classifier.is_scalar else zero_to_one)
