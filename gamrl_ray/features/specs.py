"""Features φ(x) of whole sequences, and the short specs that name them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor

from gamrl_ray.errors import UserError, require
from gamrl_ray.features import patterns
from gamrl_ray.features.automata import Automaton, matching
from gamrl_ray.features.calls import values_of
from gamrl_ray.features.regular_expression import RegularExpression
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.text import composed
from gamrl_ray.sequences.vocabulary import Vocabulary, tokenise
from gamrl_ray.user_code.importing import import_function

IUPAC = {
    **{base: base for base in "ACGT"},
    **{"U": "T", "R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"},
    **{"B": "CGT", "D": "AGT", "H": "ACT", "V": "ACG", "N": "ACGT"},
}
COMPLEMENT = str.maketrans("ACGT", "TGCA")
NO_NEGATED_FUNCTION = "not: does not take a function; negate it in your code"
Span = Callable[[int], tuple[float, float]]


def zero_to_one(length: int) -> tuple[float, float]:
    return 0, 1


@dataclass(frozen=True)
class Feature:
    measure: Callable[[Batch], Tensor]
    # The least and greatest value at a given length, which rejection sampling needs for a bound.
    span: Span | None = zero_to_one
    # Builds the same function as a finite automaton, or raises NoAutomaton.
    automaton: Callable[[], Automaton] | None = None


def measure_all(features: Sequence[Feature], batch: Batch) -> Tensor:
    """φ as `[sequence, feature]`."""
    values = torch.empty(len(features), len(batch), dtype=torch.float64, device=batch.device)
    start = 0
    for piece in batch.pieces():
        for row, feature in zip(values, features, strict=True):
            row[start : start + len(piece)] = feature.measure(piece)
        start += len(piece)
    return values.T


def _literal(text: str, vocabulary: Vocabulary) -> patterns.Pattern:
    return patterns.literal(vocabulary.tokens_of(text))


def _contains(text: str, vocabulary: Vocabulary) -> Feature:
    pattern = _literal(text, vocabulary)
    return Feature(
        lambda batch: patterns.contains(batch, pattern),
        automaton=partial(matching, [pattern], len(vocabulary), "contains"),
    )


def _starts(text: str, vocabulary: Vocabulary) -> Feature:
    pattern = _literal(text, vocabulary)
    return Feature(
        lambda batch: patterns.matches(batch.padded_to(len(pattern)), pattern)[0],
        automaton=partial(matching, [pattern], len(vocabulary), "starts"),
    )


def _ends(text: str, vocabulary: Vocabulary) -> Feature:
    pattern = _literal(text, vocabulary)
    return Feature(
        lambda batch: patterns.ends_with(batch, pattern),
        automaton=partial(matching, [pattern], len(vocabulary), "ends"),
    )


def _count(text: str, vocabulary: Vocabulary) -> Feature:
    pattern = _literal(text, vocabulary)
    return Feature(
        lambda batch: patterns.matches(batch, pattern).sum(0),
        lambda length: (0, max(length - len(pattern) + 1, 0)),
        partial(matching, [pattern], len(vocabulary), "count"),
    )


def _fraction(text: str, vocabulary: Vocabulary) -> Feature:
    any_of = [frozenset(vocabulary.tokens_of(text))]
    return Feature(
        lambda batch: patterns.matches(batch, any_of).sum(0).double() / batch.lengths.clamp(min=1)
    )


def _strands(kind: str, codes: str) -> list[list[str]]:
    """The bases that each position allows. DNA has a second strand, and RNA has not."""
    unknown = sorted(set(codes.upper()) - set(IUPAC))
    require(not unknown, f"{''.join(unknown)!r} is not an IUPAC code")
    forward = [IUPAC[code] for code in codes.upper()]
    backward = [allowed.translate(COMPLEMENT) for allowed in reversed(forward)]
    return [forward, backward] if kind == "dna" else [forward]


def strands_pattern(kind: str, codes: str) -> str:
    """The same as a regular expression."""
    spelled = ([x.replace("T", "TU") for x in strand] for strand in _strands(kind, codes))
    return "|".join("".join(f"[{x}{x.lower()}]" for x in strand) for strand in spelled)


def _nucleotides(kind: str, codes: str, vocabulary: Vocabulary) -> Feature:
    bases = [symbol.upper().replace("U", "T") for symbol in vocabulary.symbols]
    strands = [
        [frozenset(i for i, base in enumerate(bases) if base in set(allowed)) for allowed in strand]
        for strand in _strands(kind, codes)
    ]
    return Feature(
        lambda batch: reduce(torch.maximum, (patterns.contains(batch, x) for x in strands)),
        automaton=partial(matching, strands, len(vocabulary), "contains"),
    )


def _regex(pattern: str, vocabulary: Vocabulary) -> Feature:
    expression = RegularExpression(pattern)
    return Feature(
        lambda batch: on_device_of(batch, expression.found_in(vocabulary.decode(batch))),
        automaton=lambda: expression.automaton().over(vocabulary.symbols, vocabulary.separator),
    )


def on_device_of(batch: Batch, values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=batch.device)


def negated(inner: Feature) -> Feature:
    require(inner.span is zero_to_one, "not: needs a feature that lies between 0 and 1")
    build = inner.automaton
    return Feature(
        lambda batch: 1 - inner.measure(batch).double(),
        automaton=(lambda: build().scaled(-1, 1)) if build else None,
    )


def _not(spec: str, vocabulary: Vocabulary) -> Feature:
    require(not names_a_function(spec), NO_NEGATED_FUNCTION)
    return negated(_parse(spec, vocabulary))


def length(power: int, symbols: int) -> Feature:
    return Feature(
        lambda batch: batch.lengths**power,
        lambda length: (length**power, length**power),
        partial(Automaton.of_length, symbols, lambda lengths: lengths**power),
    )


def imported(name: str, decode: Callable[[Batch], list[str]]) -> Feature:
    function = import_function(name)
    return Feature(
        lambda batch: on_device_of(batch, values_of(name, function, decode(batch))), span=None
    )


KINDS: dict[str, Callable[[str, Vocabulary], Feature]] = {
    "contains": _contains,
    "starts": _starts,
    "ends": _ends,
    "count": _count,
    "fraction": _fraction,
    "dna": partial(_nucleotides, "dna"),
    "rna": partial(_nucleotides, "rna"),
    "regex": _regex,
    "not": _not,
}
# Powers of the length.
PLAIN = {"length": 1, "length_squared": 2}


def names_a_function(spec: str) -> bool:
    kind, colon, _ = spec.partition(":")
    return bool(colon) and kind not in KINDS


def function_of(spec: str) -> Callable[..., object] | None:
    """The user's function, if the spec names one."""
    return import_function(spec) if names_a_function(spec) else None


def _parse(spec: str, vocabulary: Vocabulary) -> Feature:
    if spec in PLAIN:
        return length(PLAIN[spec], len(vocabulary))
    known = ", ".join([*(f"{kind}:" for kind in KINDS), *PLAIN])
    advice = f"features are {known} and module:function"
    require(":" in spec, advice)
    if names_a_function(spec):
        try:
            return imported(spec, vocabulary.decode)
        except UserError as error:
            raise UserError(f"{error}; {advice}") from None
    kind, _, text = spec.partition(":")
    require(tokenise(text, vocabulary.unit), "nothing follows the colon")
    return KINDS[kind](text, vocabulary)


def parse_feature(spec: str, vocabulary: Vocabulary) -> Feature:
    try:
        return _parse(spec, vocabulary)
    except UserError as error:
        raise UserError(f"feature {spec!r}: {error}") from None


def parse_moments(texts: Sequence[str]) -> dict[str, float]:
    """Targets by spec, from SPEC=NUMBER."""
    targets = {}
    for text in texts:
        spec, _, number = composed(text).rpartition("=")
        require(spec not in targets, "--moment gives one feature two targets")
        try:
            targets[spec] = float(number)
        except ValueError:
            targets[spec] = math.nan
        require(spec and math.isfinite(targets[spec]), f"--moment {text!r} is not SPEC=NUMBER")
    return targets
