"""A feature's automaton gives the feature's value on every short sequence."""

import math

import numpy as np
import pytest

from gamrl_ray.energy.target import Term
from gamrl_ray.features.automata import NoAutomaton
from gamrl_ray.features.specs import parse_feature
from gamrl_ray.sequences.vocabulary import Vocabulary
from tests.support.enumeration import every_sequence

DNA, WORDS = Vocabulary("ACGT"), Vocabulary(["a", "an", "ant", "not"], "words")
SPACE = every_sequence(4, 6)
TOKENS = SPACE.tokens.numpy()
SPECS = [
    *("contains:ACA", "starts:AAC", "ends:ACA", "count:AA", "count:ACA", "dna:ARN", "dna:ACGT"),
    *("length", "length_squared", "not:contains:GG", "not:not:ends:T", "contains:ACGTACG"),
    *("regex:A.?C", "regex:^A|T$", "regex:^(AC)+$", "regex:[^A]{3}G*T", "regex:^$"),
]


@pytest.mark.parametrize(
    ("spec", "vocabulary"),
    [*((x, DNA) for x in SPECS), *((x, WORDS) for x in ("ends:an ant", "regex:^a n|t a$"))],
)
def test_it_has_the_features_values_and_zeros(spec, vocabulary):
    feature = parse_feature(spec, vocabulary)
    automaton, values = feature.automaton(), feature.measure(SPACE).numpy()
    assert np.array_equal(automaton.values(TOKENS), values)
    assert np.array_equal(automaton.as_requirement().values(TOKENS), np.where(values, 0, -math.inf))


def test_a_sum_of_terms_is_the_tilt():
    weights = {"count:AC": 0.5, "not:ends:T": -2.0, "length": 0.25, "starts:G": None}
    terms = [Term(spec, parse_feature(spec, DNA), weight) for spec, weight in weights.items()]
    first, *others = (term.automaton(SPACE[:50]) for term in terms)
    count, ends, length, starts = (term.feature.measure(SPACE).double() for term in terms)
    expected = 0.5 * count - 2 * ends + 0.25 * length + starts.log()
    assert np.array_equal(sum(others, first).values(TOKENS), expected.numpy())


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (r"regex:(A)\1", "a backreference"),
        ("regex:A(?=C)", "a lookaround"),
        ("dna:A" + "N" * 14 + "C", "over 4,000 states"),
    ],
)
def test_one_that_cannot_be_built_says_why(spec, reason):
    with pytest.raises(NoAutomaton, match=reason):
        Term(spec, parse_feature(spec, DNA), 1.0).automaton(SPACE)
