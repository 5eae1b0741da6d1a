"""Features that are found in the tokens themselves, which is far quicker than in their text."""

from collections.abc import Callable
from functools import partial, reduce

import torch

from gamrl_ray.errors import require
from gamrl_ray.features import patterns
from gamrl_ray.features.automata import matching
from gamrl_ray.features.feature import Feature, on_device_of
from gamrl_ray.features.regular_expression import RegularExpression
from gamrl_ray.sequences.vocabulary import Vocabulary

IUPAC = {
    **{base: base for base in "ACGT"},
    **{"U": "T", "R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"},
    **{"B": "CGT", "D": "AGT", "H": "ACT", "V": "ACG", "N": "ACGT"},
}
COMPLEMENT = str.maketrans("ACGT", "TGCA")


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


KINDS: dict[str, Callable[[str, Vocabulary], Feature]] = {
    "contains": _contains,
    "starts": _starts,
    "ends": _ends,
    "count": _count,
    "fraction": _fraction,
    "dna": partial(_nucleotides, "dna"),
    "rna": partial(_nucleotides, "rna"),
    "regex": _regex,
}
