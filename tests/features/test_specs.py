import random
import re

import numpy as np
import pytest
from Bio.Seq import reverse_complement

from gamrl_ray.errors import UserError
from gamrl_ray.features import regular_expression
from gamrl_ray.features.feature import measure_all
from gamrl_ray.features.specs import parse_feature
from gamrl_ray.sequences.vocabulary import Vocabulary
from gamrl_ray.tasks.motif.presets import feature_specs
from tests.support.enumeration import BITS

DNA = Vocabulary("ACGT")
_coins = random.Random(0)
TEXTS = ["".join(_coins.choices("ACGT", k=_coins.randrange(12))) for _ in range(500)]
PLAIN_PYTHON = {
    "contains:ACA": lambda x: "ACA" in x,
    "contains:" + "A" * 20: lambda x: False,
    "not:contains:G": lambda x: "G" not in x,
    "starts:AC": lambda x: x.startswith("AC"),
    "ends:GT": lambda x: x.endswith("GT"),
    "count:AA": lambda x: len(re.findall("(?=AA)", x)),
    "fraction:GC": lambda x: sum(base in "GC" for base in x) / max(len(x), 1),
    "length": len,
    "length_squared": lambda x: len(x) ** 2,
    "regex:^A.*T$": lambda x: len(x) > 1 and x[0] + x[-1] == "AT",
    "dna:ARNC": lambda x: any(re.search("A[AG].C", s) for s in (x, reverse_complement(x))),
    "builtins:len": len,
}


def values(spec, texts, vocabulary=DNA):
    return measure_all([parse_feature(spec, vocabulary)], vocabulary.encode(texts))[:, 0].tolist()


@pytest.mark.parametrize("spec", PLAIN_PYTHON)
def test_a_batch_gives_what_plain_python_does(spec):
    expected = [float(PLAIN_PYTHON[spec](text)) for text in TEXTS]
    assert values(spec, TEXTS) == pytest.approx(expected)
    assert values(spec, [""]) == [PLAIN_PYTHON[spec]("")]
    if span := parse_feature(spec, DNA).span:
        for text, value in zip(TEXTS, expected, strict=True):
            assert span(len(text))[0] <= value <= span(len(text))[1]


def two_numbers(text):
    return np.ones(2)


def test_a_regex_that_python_would_spin_on_finishes():
    assert values("regex:^([ACGT]+)+N", ["ACG" * 10] * 100) == [0] * 100


def test_a_regex_that_spins_anyway_is_refused(monkeypatch):
    monkeypatch.setattr(regular_expression, "SPARE_SECONDS", 0.05)
    with pytest.raises(UserError, match="backtracks too much"):
        values(r"regex:^(A|AA|(A))+\1\2[CG]", ["A" * 60])


def test_words_match_whole():
    words = Vocabulary(["a", "cat", "cats"], "words")
    assert values("contains:a cat", ["a cat", "a cats", "cat a"], words) == [1, 0, 0]


def test_the_published_features_are_zero_when_present():
    specs = feature_specs("10001011111000")
    patterns = {name: specs[name].rpartition(":")[2] for name in ("d1", "d2", "d3")}
    assert patterns == {"d1": "10101101011010", "d2": "1001001100100110", "d3": "0011001"}
    assert values(specs["m"], ["010001011111000", "0"], BITS) == [0, 1]
    assert values(specs["d0"], ["10", "01"], BITS) == [0, 1]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("contains:AXA", "'X' is not in the vocabulary"),
        ("contains:", "nothing follows"),
        ("regex:(", "unterminated"),
        ("dna:AZ", "not an IUPAC code"),
        ("has:A", "cannot import"),
        ("gc", "features are contains:"),
        ("not:length", "between 0 and 1"),
        ("builtins:str", "finite number"),
        ("builtins:list", "one finite number"),
        (f"{__name__}:two_numbers", "one finite number"),
        ("regex:a{99999999999999999999}", "too large"),
        ("regex:(a{1000}){1000}", "past the limit"),
        ("regex:" + "(" * 2000 + ")" * 2000, "recursion"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_spec_is_named(spec, cause):
    with pytest.raises(UserError, match=cause):
        values(spec, ["ACGT"])
