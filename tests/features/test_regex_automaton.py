"""A regular expression's automaton agrees with Python's `re`, over characters and over bytes."""

import itertools
import random
import re

import numpy as np
import pytest

from gamrl_ray.features.lifting import over_utf8
from gamrl_ray.features.regex_automaton import compiled
from gamrl_ray.features.regular_expression import RegularExpression
from gamrl_ray.sequences.batch import Batch

LETTERS = "ab{}1 \nAé٣★😊"
ATOMS = [*"ab1 .é★😊{}", "{}", r"\n", r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", r"[\D\S]", "[]a]"]
ATOMS += [r"[^\W\d]", "[a-é]", "[^a😊]", r"\x41"]
ANCHORS = ["^", "$", r"\A", r"\Z", r"\b", r"\B"]
REPEATS = ["", "", "", "*", "+", "?", "*?", "{2}", "{,2}", "{1,}"]


def random_pattern(source, depth=2):
    def item():
        if source.random() < 0.2:
            return source.choice(ANCHORS)
        if depth and source.random() < 0.25:
            opening = source.choice(["(", "(?:", "(?i:", "(?s:", "(?m:"])
            return f"{opening}{random_pattern(source, depth - 1)}){source.choice(REPEATS)}"
        return source.choice(ATOMS) + source.choice(REPEATS)

    branches = range(source.choice([1, 1, 2]))
    return "|".join("".join(item() for _ in range(source.randint(1, 3))) for _ in branches)


@pytest.mark.parametrize("seed", range(4))
def test_random_patterns_find_what_python_finds(seed):
    source, mixed = random.Random(seed), 0
    texts = ["".join(x) for n in range(4) for x in itertools.product(LETTERS, repeat=n)]
    texts += ["".join(source.choices(LETTERS, k=6)) for _ in range(300)]
    for _ in range(100):
        pattern = source.choice(["", "", "(?a)", "(?m)"]) + random_pattern(source)
        expected = [bool(re.search(pattern, text)) for text in texts]
        assert compiled(pattern).found_in(texts) == expected, pattern
        mixed += len(set(expected)) == 2
    assert mixed > 50


@pytest.mark.parametrize("pattern", ["a{}b", r"^[\D\S]$", "a{e<=1}", r"^\w$", r"\s", "a$\n"])
def test_the_feature_is_pythons_where_other_engines_differ(pattern):
    texts = ["a{}b", "ab", "b", "1", " ", "a{e<=1}", "²", "\u0301", "\x1c", "a\n", "a\n\n", "x"]
    expected = [bool(re.search(pattern, text)) for text in texts]
    assert RegularExpression(pattern).found_in(texts) == expected and any(expected)


@pytest.mark.parametrize("pattern", ["★|😊", "🐈", "^.$", "^[^a]{2}$", "\ufffda", r"^\d+$", "é$"])
def test_any_bytes_are_read_as_they_are_decoded(pattern):
    source = random.Random(0)
    characters = [each.encode() for each in "aé٣★😊🐈"]
    pieces = characters + [x[:n] for x in characters for n in range(1, len(x))]
    pieces += [bytes([byte]) for byte in b"\x80\x8a\xa0\xbf\xc0\xe0\xed\xf4\xff"]
    texts = [b"".join(source.choices(pieces, k=source.randint(0, 3))) for _ in range(5000)]
    expected = [bool(re.search(pattern, text.decode(errors="replace"))) for text in texts]
    found = over_utf8(compiled(pattern)).values(Batch.of(list(map(list, texts))).tokens.numpy())
    assert np.array_equal(found, expected) and any(expected)
