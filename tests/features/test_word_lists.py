"""Word lists, schemas and fields: automata against Python's own reading of the text."""

import json
import random
import re

import numpy as np
import pytest

from gamrl_ray import DataTask, UserError, load_run, train
from gamrl_ray.energy.target import Term
from gamrl_ray.energy.twisting import CombinedAutomaton
from gamrl_ray.features.specs import Resources, parse_feature, read_files
from gamrl_ray.sequences.batch import Batch, Context, Prompt


class Pieces:
    """Bytes, and longer tokens that cross words."""

    drops_first_space = False
    piece_bytes = (*(bytes([x]) for x in range(256)), b" ab", b"ab ", b"b a", "é ".encode(), b'":')

    def __len__(self):
        return len(self.piece_bytes)

    def decode(self, batch):
        texts = (b"".join(self.piece_bytes[x] for x in row) for row in batch.rows())
        return [each.decode(errors="replace") for each in texts]


CODEC = Pieces()


def encoded(*texts):
    return Batch.of([list(text.encode()) for text in texts])


def random_batch(pick, tokens):
    return Batch.of([pick.choices(tokens, k=pick.randint(0, 9)) for _ in range(1500)])


@pytest.mark.parametrize("seed", range(4))
def test_a_word_lists_automaton_finds_whole_words(seed):
    pick = random.Random(seed)
    words = {"".join(pick.choices("abé -", k=pick.randint(1, 4))).strip() or "a" for _ in range(6)}
    feature = parse_feature("words:f", CODEC, Resources({"f": "\n".join(words)}))
    batch = random_batch(pick, [*b"ab -.", 0xC3, 0xA9, *range(256, 260)])
    expected = [
        any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text) for word in words)
        for text in CODEC.decode(batch)
    ]
    assert 0 < sum(expected) < len(expected) and feature.measure(batch).tolist() == expected
    assert feature.automaton().values(batch.tokens.numpy()).tolist() == expected


def test_many_bans_make_the_automaton_of_one_list():
    words = str.split("court judge jury law lawyer legal case crime trial bail bar bench plea oath")
    terms = [Term(x, parse_feature(f"not:word:{x}", CODEC)) for x in words]
    found = CombinedAutomaton.of(terms, Batch.of([]), len(CODEC), 16)
    listed = parse_feature("words:f", CODEC, Resources({"f": "\n".join(words)})).automaton()
    assert len(found.covered) == len(words) and len(found.automaton.moves) == len(listed.moves) < 60
    values = found.automaton.values(encoded("a lawyer.", "lawyers", "oath").tokens.numpy())
    assert values.tolist() == [-np.inf, 0, -np.inf]


@pytest.mark.parametrize("pattern", [r"\d\s\w", r"^\w+\s$"])
def test_classes_of_characters_have_an_automaton(pattern):
    batch = random_batch(random.Random(0), [*b"a7 ", 0xC3, 0xA9, 0xD9, 0xA3, 257])
    expected = [bool(re.search(pattern, text)) for text in CODEC.decode(batch)]
    automaton = parse_feature(f"regex:{pattern}", CODEC).automaton()
    assert any(expected) and automaton.values(batch.tokens.numpy()).tolist() == expected


def test_a_schema_takes_its_json_and_nothing_else(tmp_path):
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": ["name", "age"]}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema, indent=2), "utf-8-sig")
    feature = parse_feature(spec := f"json:{path}", CODEC, Resources(read_files([spec])))
    good = '{"name": "é", "age": 3}'
    batch = encoded(good, f" {good}", f"{good}.", good.replace("3", "٣"), '{"name": "a"}')
    assert feature.automaton().values(batch.tokens.numpy()).tolist() == [1, 1, 0, 0, 0]
    assert feature.measure(batch).tolist() == [1, 1, 0, 0, 0]
    with pytest.raises(UserError, match="schema cannot be used"):
        parse_feature("json:f", CODEC, Resources({"f": "{"}))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("word:{all}", [1, 0, 0, 0]),
        ("words:{all}", [1, 1, 0, 0]),
        ("not:word:{all}", [0, 0, 1, 1]),
        ("regex:^{one}{1,2}", [0, 0, 1, 0]),
        ("contains:{{one}}", [0, 0, 0, 1]),
        (r"copies:\d+", [0, 1, 0, 0]),
    ],
)
def test_a_field_is_text_and_never_a_pattern(spec, expected):
    prompt = Prompt("7 and 12", json.dumps({"all": ["a", "b"], "one": ".*"}))
    own = encoded("b a", "12 a 7", ".* 7 121", "{one}")
    batch = Batch(own.packed, Context.of(encoded(""), [prompt])[0 * own.lengths])
    feature = parse_feature(spec, CODEC, Resources(has_fields=True))
    assert feature.measure(batch).tolist() == expected
    assert feature.at(prompt).automaton().values(own.tokens.numpy()).tolist() == expected


def test_a_rare_requirement_on_data_and_a_list_that_is_gone(tmp_path):
    pick, motif = random.Random(0), "CACGTGACGTCAAT"
    (data := tmp_path / "dna.txt").write_text(
        "\n".join("".join(pick.choices("ACGT", k=20)) for _ in range(200))
    )
    (banned := tmp_path / "banned.txt").write_text(f"{motif}AAAAAA\r\n", "utf-8-sig")
    required = f"contains:{motif}", f"not:words:{banned}"
    train(DataTask(data, require=required, moment="starts:T=0.5", max_updates=50), tmp_path / "run")
    banned.unlink()
    run = load_run(tmp_path / "run")
    samples = run.sample(2000)
    assert all(motif in each for each in samples) and f"{motif}AAAAAA" not in samples
    assert sum(each.startswith("T") for each in samples) / 2000 == pytest.approx(0.5, abs=0.05)
    # Seven places for 14 bases, under a prior that is nearly uniform, and then the moment's tilt.
    assert run.metrics["log_z"] == pytest.approx(np.log(7 / 4**14), abs=2)
