"""Features of the text, and their automata over tokens, on every sequence."""

import re

import pytest

from gamrl_ray import LmTask, UserError, Vocabulary, batched, train
from gamrl_ray.features.calls import remembering_calls
from gamrl_ray.features.specs import parse_feature
from tests.support.enumeration import every_sequence
from tests.support.lm_space import LENGTH, SPACE, TEXTS
from tests.support.tiny_lm import tiny_model

BATCHES = []
EXPECTED = {
    "word:ab": lambda x: "ab" in re.findall(r"\w+", x),
    "word:é": lambda x: "é" in re.findall(r"\w+", x),
    "not:word:a": lambda x: "a" not in re.findall(r"\w+", x),
    "word:a ab": lambda x: bool(re.search(r"\ba ab\b", x)),
    "contains:ba": lambda x: "ba" in x,
    "contains:aé": lambda x: "aé" in x,
    "starts: a": lambda x: x.startswith(" a"),
    "ends:b": lambda x: x.endswith("b"),
    "count:ab": lambda x: x.count("ab"),
    "regex:^a+b ?c$": lambda x: bool(re.search("^a+b ?c$", x)),
    "regex:é|c": lambda x: "é" in x or "c" in x,
    "regex:^[^é]*$": lambda x: "é" not in x,
    r"regex:\w\W\w": lambda x: bool(re.search(r"\w\W\w", x)),
    "rna:AC": lambda x: "ac" in x,
}


@batched
def spaces(texts):
    BATCHES.append(len(texts))
    return [text.count(" ") for text in texts]


def feature(model, spec):
    return LmTask(model, LENGTH, require=spec).parsed([spec])[spec]


@pytest.mark.parametrize("spec", EXPECTED)
def test_a_text_is_found_however_it_is_tokenised(tiny, spec):
    own, expected = feature(tiny, spec), [float(EXPECTED[spec](text)) for text in TEXTS]
    assert own.measure(SPACE).tolist() == expected and len(set(expected)) > 1
    assert own.automaton().values(SPACE.tokens.numpy()).tolist() == expected


def test_a_function_may_take_batches_and_sees_each_text_once(tiny):
    own = feature(tiny, f"{__name__}:spaces")
    BATCHES.clear()
    with remembering_calls():
        for _ in range(2):
            assert own.measure(SPACE).tolist() == [text.count(" ") for text in TEXTS]
    assert sum(BATCHES) == len(set(TEXTS)) and len(BATCHES) < 4


def test_a_classifiers_label_is_its_own_top_one(tiny, tmp_path):
    from transformers import pipeline

    folder = tiny_model(tmp_path, "bert", 1, id2label={0: "NO", 1: "YES"}, initializer_range=1.0)
    rows = [n for n, text in enumerate(TEXTS) if text and "\ufffd" not in text][::3]
    labels = pipeline("text-classification", folder)([TEXTS[n] for n in rows])
    found = feature(tiny, f"classifier:{folder}:yes").measure(SPACE[rows]).tolist()
    assert found == [float(each["label"] == "YES") for each in labels] and 0 < sum(found) < len(
        rows
    )
    with pytest.raises(UserError, match="has the labels NO, YES"):
        feature(tiny, f"classifier:{folder}:maybe")


@pytest.mark.parametrize("vocabulary", [Vocabulary("ab "), Vocabulary(["a", "ab", "b"], "words")])
def test_a_word_is_found_in_a_vocabulary_of_the_users_too(vocabulary):
    space, word = every_sequence(3, 4), parse_feature("word:ab", vocabulary)
    expected = [float("ab" in text.split()) for text in vocabulary.decode(space)]
    assert word.measure(space).tolist() == expected
    assert word.automaton().values(space.tokens.numpy()).tolist() == expected


def repeats_the_prompt(text, prompt):
    return prompt in text


def test_a_function_with_a_second_parameter_gets_each_prompt(tiny, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    run = train(
        LmTask(tiny, LENGTH, prompts=path, require=f"{__name__}:repeats_the_prompt"), size=128
    )
    for prompt in "abc":
        assert all(prompt in text for text in run.given(prompt).sample(30))
