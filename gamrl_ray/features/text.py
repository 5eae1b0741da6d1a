"""Features of the text that a language model generates, whatever its tokens."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from gamrl_ray.errors import UserError, require
from gamrl_ray.features import patterns, specs
from gamrl_ray.features.automata import Automaton, matching
from gamrl_ray.features.calls import batched, values_of
from gamrl_ray.features.lifting import WORD_CHARACTERS, lifted, over_utf8, whole_word
from gamrl_ray.features.regular_expression import RegularExpression
from gamrl_ray.features.specs import Feature, Span, on_device_of, zero_to_one
from gamrl_ray.models.pretrained.classifier import Label
from gamrl_ray.models.pretrained.snapshots import Snapshot
from gamrl_ray.models.pretrained.tokenizer import Tokenizer
from gamrl_ray.sequences.batch import Batch

OWN_KINDS = ("word", "classifier")
LITERAL: dict[str, Callable[[str, str], float]] = {
    "contains": str.__contains__,
    "starts": str.startswith,
    "ends": str.endswith,
    "count": lambda text, part: len(re.findall(f"(?={re.escape(part)})", text)),
}


def names_a_function(spec: str) -> bool:
    return specs.names_a_function(spec) and spec.partition(":")[0] not in OWN_KINDS


def classifier_of(spec: str) -> str | None:
    """The model of `classifier:MODEL:LABEL`."""
    kind, _, rest = re.sub("^(not:)*", "", spec).partition(":")
    if kind != "classifier":
        return None
    require(all(rest.rpartition(":")), f"feature {spec!r} is not classifier:MODEL:LABEL")
    return rest.rpartition(":")[0]


def word_pattern(word: str) -> re.Pattern[str]:
    return re.compile(f"(?<![{WORD_CHARACTERS}]){re.escape(word)}(?![{WORD_CHARACTERS}])")


@dataclass(frozen=True)
class TextFeatures:
    tokenizer: Tokenizer
    # By name, for classifiers.
    snapshots: dict[str, Snapshot]

    def parse(self, spec: str) -> Feature:
        try:
            return self._parse(spec)
        except UserError as error:
            raise UserError(f"feature {spec!r}: {error}") from None

    def _parse(self, spec: str) -> Feature:
        kind, colon, text = spec.partition(":")
        if spec in specs.PLAIN:
            return specs.length(specs.PLAIN[spec], len(self.tokenizer))
        if names_a_function(spec):
            return specs.imported(spec, self.tokenizer.decode)
        known = ", ".join([*(f"{x}:" for x in (*OWN_KINDS, *specs.KINDS)), *specs.PLAIN])
        require(colon, f"features are {known} and module:function")
        require(text, "nothing follows the colon")
        if kind == "not":
            require(not names_a_function(text), specs.NO_NEGATED_FUNCTION)
            return specs.negated(self._parse(text))
        if kind == "classifier":
            return self._label(spec)
        if kind == "word":
            found = word_pattern(text).search
            return self._each(lambda x: bool(found(x)), partial(whole_word, text))
        if kind == "fraction":
            return self._each(lambda x: sum(map(text.__contains__, x)) / max(len(x), 1))
        if kind in LITERAL:
            build = partial(matching, [patterns.literal(text.encode())], 256, kind)
            span = None if kind == "count" else zero_to_one
            return self._each(lambda x: LITERAL[kind](x, text), build, span)
        return self._regex(text if kind == "regex" else specs.strands_pattern(kind, text))

    def _each(
        self,
        value: Callable[[str], float],
        over_bytes: Callable[[], Automaton] | None = None,
        span: Span | None = zero_to_one,
    ) -> Feature:
        return Feature(
            lambda batch: on_device_of(batch, list(map(value, self.tokenizer.decode(batch)))),
            span,
            cache(lambda: self._over_tokens(over_bytes())) if over_bytes else None,
        )

    def _over_tokens(self, over_bytes: Automaton) -> Automaton:
        if self.tokenizer.drops_first_space:
            over_bytes = over_bytes.skipping_first(ord(" "))
        return lifted(over_bytes, self.tokenizer.piece_bytes)

    def _regex(self, pattern: str) -> Feature:
        expression = RegularExpression(pattern)
        return Feature(
            lambda batch: on_device_of(batch, expression.found_in(self.tokenizer.decode(batch))),
            automaton=cache(lambda: self._over_tokens(over_utf8(expression.automaton()))),
        )

    def _label(self, spec: str) -> Feature:
        label = Label(self.snapshots[classifier_of(spec) or ""], spec.rpartition(":")[2])

        def measure(batch: Batch) -> list[float]:
            flags = batched(partial(label.is_top_for, device=batch.device))
            return values_of(spec, flags, self.tokenizer.decode(batch))

        return Feature(lambda batch: on_device_of(batch, measure(batch)))
