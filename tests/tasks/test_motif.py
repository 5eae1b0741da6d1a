import json
import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from gamrl_ray import MotifTask, load_run, train
from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.results.records import Replicate
from gamrl_ray.storage import Bundle
from gamrl_ray.tasks.motif.presets import validation_size
from tests.support.enumeration import BITS, every_sequence

CPU = torch.device("cpu")
SHORT = {"motif": "10110", "length": 8}
TASK, REPLICATE = MotifTask("smoke", **SHORT), Replicate(100, 0, "10110")


@pytest.fixture(scope="module")
def prepared():
    return TASK.prepare(REPLICATE, CPU)


def run(prepared, algorithm):
    outcome = TASK.run(prepared, REPLICATE, algorithm, lambda point: None, CPU)
    return {name: value for name, value in outcome.metrics.items() if name != "train_seconds"}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_improves_on_the_prior(prepared, name):
    metrics = run(prepared, ALGORITHMS[name])
    assert metrics["freq_policy"] > metrics["freq_prior"]
    assert ("kl" in metrics) != ("kl_own_target" in metrics)


def test_cyclic_distillation_moves_its_own_target_and_leaves_the_cache_alone(prepared):
    before = run(prepared, ALGORITHMS["dpg_off"])
    cyclic, curve = replace(ALGORITHMS["distill_cyclic"], cycle_rounds=1), []
    metrics = TASK.run(prepared, REPLICATE, cyclic, curve.append, CPU).metrics
    assert all("kl_own_target" in each and "kl" not in each for each in (metrics, curve[-1]))
    assert run(prepared, ALGORITHMS["dpg_off"]) == before


def test_cyclic_distillation_is_scored_on_the_target_that_it_was_given(prepared):
    cyclic = replace(ALGORITHMS["distill_cyclic"], cycle_rounds=1)
    outcome = TASK.run(prepared, REPLICATE, cyclic, lambda point: None, CPU)
    given = TASK.evaluation(prepared, REPLICATE, CPU).problem.validation_sample
    scores = Lstm.restore(outcome.model, "policy", CPU).log_prob(given.batch)
    assert "kl_own_target" in outcome.metrics
    assert outcome.metrics["ce_target"] == pytest.approx(given.cross_entropy(scores))


def test_the_sample_behind_the_reported_kl_steers_nothing(prepared):
    flipped = prepared.without()
    flipped.arrays["reference/tokens"] = prepared.arrays["reference/tokens"][::-1].copy()
    before, after = (run(each, ALGORITHMS["dpg_off"]) for each in (prepared, flipped))
    assert before["ess"] != after["ess"]
    assert all(before[name] == after[name] for name in ("ce_target", "ce_policy", "swaps"))


def test_a_cache_hit_changes_nothing(prepared, tmp_path):
    prepared.write(tmp_path / "cached")
    algorithm = ALGORITHMS["dpg_off"]
    assert run(Bundle.read(tmp_path / "cached"), algorithm) == run(prepared, algorithm)


@pytest.mark.parametrize(
    ("group", "may_change"),
    [("test", {"ce_policy"}), ("data", {"copied"})],
)
@pytest.mark.parametrize("name", ["distill", "dpg_off"])
def test_the_policy_learns_from_neither_d_nor_the_test_set(prepared, name, group, may_change):
    flipped = prepared.without()
    flipped.arrays[f"{group}/tokens"] = 1 - prepared.arrays[f"{group}/tokens"]
    before, after = run(prepared, ALGORITHMS[name]), run(flipped, ALGORITHMS[name])
    assert {key for key in before if before[key] != after[key]} == may_change


def test_reported_figures_agree_with_enumeration(tmp_path):
    metrics = train(MotifTask(**SHORT, max_updates=300), tmp_path, size=200).metrics
    texts = BITS.decode(every_sequence(2, 11))
    true = [len(text) == 8 and "10110" in text for text in texts]
    stored, bundle = load_run(tmp_path), Bundle.read(tmp_path / "model.safetensors")
    log_r, log_pi = (torch.tensor(stored.score(texts, model)) for model in ("prior", "policy"))
    features = {
        "m": lambda x: "10110" not in x,
        "d0": lambda x: not x.startswith("1"),
        "d1": lambda x: "10101" not in x,
        "d2": lambda x: "1001001" not in x,
        "d3": lambda x: "00" not in x,
    }
    weights = bundle.info["energy"]["weights"]
    tilt = torch.tensor([sum(weights[k] * f(x) for k, f in features.items()) for x in texts])
    log_p, has_motif = (log_r + tilt).log_softmax(0), ["10110" in text for text in texts]

    assert metrics["entropy"] == pytest.approx(math.log(sum(true)) / 9)
    assert metrics["log_z"] == pytest.approx(float((log_r + tilt).logsumexp(0)), abs=0.03)
    assert metrics["kl"] == pytest.approx(float(log_p.exp() @ (log_p - log_pi)), abs=0.02)
    for name, scores in {"prior": log_r, "ebm": log_p, "policy": log_pi}.items():
        assert metrics[f"ce_{name}"] == pytest.approx(float(-scores[true].mean() / 9), abs=0.005)
        frequency = float(scores[has_motif].exp().sum())
        assert metrics[f"freq_{name}"] == pytest.approx(frequency, abs=0.025)
    assert metrics["freq_policy"] > 0.97


def test_a_transformer_serves_as_prior_and_policy(gamrl, tmp_path):
    words = "--motif 10110 --length 8 --network transformer --max-updates 200 --size 200 --lr 2e-2"
    words += " --preset smoke"
    assert gamrl("train", "motif", *words.split(), "--out", tmp_path)[0] == 0
    run = load_run(tmp_path)
    assert run.metrics["kl"] < run.metrics["kl_prior"] / 2
    assert sum("10110" in text for text in run.sample(1000)) > 950
    assert Bundle.read(tmp_path / "model.safetensors").info["prior"]["kind"] == "transformer"


def test_the_exact_energy_is_learned_from_white_noise():
    metrics = train(MotifTask(**SHORT, energy="exact", p_zero=0.6, max_updates=300)).metrics
    assert metrics["ce_prior"] == pytest.approx(8 * math.log(2) / 9)
    assert metrics["ce_policy"] / metrics["entropy"] < 1.02
    assert metrics["log_z"] == pytest.approx(0, abs=0.01)


def test_scarce_data_keeps_its_two_priors_apart():
    task = MotifTask("scarce", **SHORT, max_updates=25)
    metrics = train(task, size=50).metrics
    assert metrics["ce_prior"] < metrics["ce_gam_prior"]
    assert metrics["ce_ebm"] < metrics["ce_prior"]
    assert {"r trained alone", "the GAM's prior"} < set(task.layout().panels[0].references)


def test_the_published_distillation_trains_a_fresh_network(prepared):
    algorithm = replace(MotifTask("paper").algorithms()["distill"], kept_samples=400, lr=0.02)
    assert run(prepared, algorithm)["freq_policy"] > 0.8


def test_validation_sizes():
    sizes = [validation_size(n, "compact") for n in (100, 500, 1000, 5000, 10_000, 20_000)]
    assert sizes == [100, 500, 500, 1250, 2000, 2000]
    assert validation_size(20, "scarce") == 20


def test_a_run_that_diverges_is_recorded(gamrl, tmp_path):
    status, _, messages = gamrl("train", "motif", "--preset=smoke", "--lr=1e4", "--out", tmp_path)
    assert status == 1 and "diverged" in messages
    assert json.loads((tmp_path / "result.json").read_text())["status"] == "diverged"


@pytest.mark.parametrize(
    ("size", "schedule", "expected"),
    [
        (4999, "auto", "fit_as_published"),
        (5000, "auto", "fit_to_convergence"),
        (5000, "published", "fit_as_published"),
    ],
)
def test_the_size_picks_the_priors_schedule(monkeypatch, size, schedule, expected):
    for name in ("fit_as_published", "fit_to_convergence"):
        monkeypatch.setattr(f"gamrl_ray.tasks.motif.task.{name}", Mock(side_effect=KeyError(name)))
    with pytest.raises(KeyError, match=expected):
        MotifTask(prior_schedule=schedule, **SHORT).prepare(Replicate(size, 0, "10110"), CPU)


@pytest.mark.parametrize(("kl", "updates"), [(3, 1400), (0.0625, 700), (0.02, 400), (-0.001, 400)])
def test_a_twist_of_a_near_prior_gets_fewer_updates(kl, updates):
    assert MotifTask(policy="twisted").schedule().for_distance(kl).max_updates == updates
    assert MotifTask().schedule().for_distance(kl) == MotifTask().schedule()
