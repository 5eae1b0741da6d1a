import json
from dataclasses import replace

import pytest
import torch

from gamrl_ray import BleuTask, UserError, train
from gamrl_ray.algorithms.conditional import ALGORITHMS
from gamrl_ray.models.translator import Translator
from gamrl_ray.results.records import Replicate
from gamrl_ray.tasks.bleu.corpus import read_pairs
from gamrl_ray.tasks.bleu.fine_tuning import pose, schedule_of
from gamrl_ray.tasks.bleu.numbers import generated_pairs
from gamrl_ray.tasks.bleu.scores import Bleu
from gamrl_ray.tasks.bleu.subwords import Subwords
from gamrl_ray.tasks.bleu.translation import TextModel
from gamrl_ray.training.monitor import Monitor
from gamrl_ray.training.training import Training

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


@pytest.mark.parametrize("name", ["reinforce", "reinforce_value", "reinforce_loo"])
def test_fine_tuning_raises_the_reward(pretrained, name):
    """On one pair, from a prior that is made unsure, so that a few updates are enough."""
    prepared, pair = pretrained[1], generated_pairs(1)[0]
    prior = TextModel(Translator.restore(prepared, "prior", CPU), Subwords.restore(prepared))
    prior.network.norm.weight.data *= 0.6
    algorithm, curve = replace(ALGORITHMS[name], lr=3e-3), []
    problem = pose(prior, None, [pair], Bleu())
    algorithm.run(
        Training(problem, schedule_of(30), algorithm.lr, 0, Monitor(problem, curve.append))
    )
    _, first, *_, last = curve
    assert last["reward"] > first["reward"] + 0.08
    if name == "reinforce_value":
        assert last["value_error"] < first["value_error"] / 2


def test_conditional_dpg_moves_a_feature_as_its_weight_says(pretrained):
    task, prepared = pretrained
    tilted = prepared.without()
    tilted.info["tilt"] = prepared.info["tilt"] | {"weights": [-10.0, 0, 0, 0]}
    algorithm = replace(ALGORITHMS["dpg_conditional"], lr=2e-3)
    metrics = run((replace(task, max_updates=30), tilted), algorithm)[0].metrics
    assert metrics["moment_policy:length_ratio"] < metrics["moment_prior:length_ratio"] - 0.1


def test_the_gams_moments_are_nearer_the_datas_than_the_priors_are(corpus):
    task = BleuTask(corpus, hidden=16, subwords=200, pretrain_updates=20, feature="length_ratio")
    metrics = task.prepare(REPLICATE, CPU).info["metrics"]
    prior, gam, data = (metrics[f"moment_{x}:length_ratio"] for x in ("prior", "ebm", "data"))
    assert abs(gam - data) < abs(prior - data) / 2


def test_the_entropy_bonus_raises_the_entropy(pretrained):
    task, prepared = pretrained
    algorithm = replace(ALGORITHMS["reinforce_loo"], lr=2e-3, entropy_bonus=1.0)
    metrics = run((replace(task, max_updates=10), prepared), algorithm)[0].metrics
    assert metrics["entropy_policy"] > 1.3 * metrics["entropy_mle"]


def test_chinese_targets_are_warned_of_and_scored_with_their_tokenizer(tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text("".join(f"go {n}\t我今天想去公园散步\n" for n in range(30)), "utf-8")
    sizes = {"hidden": 16, "subwords": 40, "pretrain_updates": 120, "max_updates": 1}
    assert "--bleu-tokenizer zh" in BleuTask(path, **sizes).cautions()[0]
    record = train(BleuTask(path, **sizes, bleu_tokenizer="zh")).record
    assert record.metrics["bleu_greedy"] == pytest.approx(100)
    assert not any("tokenizer" in each for each in record.warnings)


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
