import json
from dataclasses import replace

import pytest
import torch

from gamrl_ray import BleuTask, UserError
from gamrl_ray.records import Replicate
from gamrl_ray.tasks.bleu.algorithms import ALGORITHMS
from gamrl_ray.tasks.bleu.corpus import read_pairs
from gamrl_ray.tasks.bleu.numbers import generated_pairs

CPU, REPLICATE = torch.device("cpu"), Replicate(150, 0)
pytestmark = pytest.mark.xdist_group("bleu")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "pairs.tsv"
    path.write_text("".join(f"{x}\t{y}\n" for x, y in generated_pairs(200)), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def pretrained(corpus):
    task = BleuTask(corpus, hidden=32, subwords=200, pretrain_updates=150, max_updates=2)
    return task, task.prepare(REPLICATE, CPU)


def run(pretrained, algorithm):
    task, prepared = pretrained
    curve = []
    return task.run(prepared, REPLICATE, algorithm, curve.append, CPU), curve


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_reports_what_the_tables_need(pretrained, name):
    outcome, curve = run(pretrained, replace(ALGORITHMS[name], entropy_bonus=0.01))
    metrics, layout = outcome.metrics, pretrained[0].layout()
    assert {each.metric for each in layout.league} <= set(metrics)
    assert {each for panel in layout.panels for each in panel.references.values()} <= set(metrics)
    assert {"reward", "entropy_policy", "gradient_variance"} <= set(curve[0])
    assert ("value_error" in curve[0]) == (name == "reinforce_value")
    assert metrics["bleu_greedy_mle"] > 20 and metrics["ce_policy"] != metrics["ce_mle"]
    if name == "reinforce_loo":
        assert metrics["gradient_variance"] < metrics["gradient_variance_plain"] / 2


def test_collapse_is_reported(pretrained):
    task, prepared = pretrained
    certain = prepared.without()
    certain.arrays["prior/output_bias"] = prepared.arrays["prior/output_bias"].copy()
    certain.arrays["prior/output_bias"][0] = 50
    outcome, _ = run((task, certain), ALGORITHMS["reinforce"])
    assert outcome.metrics["collapsed"] == 1 and "--entropy-bonus" in outcome.warnings[0]


def test_a_trained_model_translates_a_file_line_for_line(gamrl, corpus, tmp_path):
    sizes = ["--hidden", 32, "--subwords", 200, "--pretrain-updates", 100, "--max-updates", 1]
    assert gamrl("train", "bleu", corpus, *sizes, "--out", tmp_path)[0] == 0
    assert json.loads((tmp_path / "result.json").read_text())["bleu_sampled_mle"] > 5
    (tmp_path / "in.txt").write_text("two red hats in box 7\n\nsix ☃ pens in box 1\n", "utf-8")
    first, blank, last = gamrl("translate", tmp_path, tmp_path / "in.txt")[1].splitlines()
    assert "dans la boîte" in first and not blank and last


def test_pairs_keep_their_quotation_marks_and_lose_further_columns(tmp_path):
    (tmp_path / "a").write_bytes(b'\xef\xbb\xbf"Hi\t"Salut\tCC-BY\r\n\r\nA  b\tc"\r\n')
    assert read_pairs([tmp_path / "a"]) == [('"Hi', '"Salut'), ("A b", 'c"')]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (["a\nb\n", "a\n"], "line 2 has no partner"),
        (["a\nb\nc", "a\n\nc"], "line 2: the target is empty"),
        (["a\tb\nc\n"], "line 2: no tab"),
        (["a\tb\n\td\n"], "line 2: the source is empty"),
    ],
)
def test_bad_pairs_get_their_line(tmp_path, contents, message):
    paths = [tmp_path / str(number) for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_text(content)
    with pytest.raises(UserError, match=message):
        read_pairs(paths)


def test_a_source_stays_in_one_split(tmp_path):
    (tmp_path / "a").write_text("".join(f"s{n % 30}\tt{n}\n" for n in range(90)))
    parts = vars(BleuTask(tmp_path / "a").splits).values()
    assert sum(len({source for source, _ in part}) for part in parts) == 30
