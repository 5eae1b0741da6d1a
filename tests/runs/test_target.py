"""What `gamrl sample` prints by default, against enumeration."""

import json
import math
import random
from collections import Counter

import pytest
import torch

from gamrl_ray import DataTask, EnergyTask, MotifTask, load_run, train
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.quasi_rejection import Pilot
from tests.support.enumeration import BITS, every_sequence

pytestmark = pytest.mark.xdist_group("target")
SPACE = every_sequence(2, 6)
TEXTS = BITS.decode(SPACE)


def has_two_ones(text):
    return text.count("1") == 2


def ones(batch):
    return 0.7 * (batch.tokens == 1).sum(1)


@pytest.fixture(scope="module")
def hardly_trained(tmp_path_factory):
    """Its policy breaks the requirement in most samples, and is far off the moment."""
    source, folder = random.Random(0), tmp_path_factory.mktemp("bits")
    texts = ("".join(source.choices("01", k=source.randint(4, 6))) for _ in range(300))
    (path := folder / "bits.txt").write_text("\n".join(texts))
    goals = {"require": f"{__name__}:has_two_ones", "moment": "ends:1=0.85"}
    train(DataTask(path, **goals, hidden=8, max_updates=1, policy="copy"), folder / "run")
    return folder / "run"


@pytest.mark.parametrize("is_listed", [True, False], ids=["exact pilot", "sampled pilot"])
def test_samples_follow_the_target_and_the_density_that_is_printed(
    hardly_trained, gamrl, monkeypatch, is_listed
):
    if not is_listed:
        monkeypatch.setattr("gamrl_ray.runs.stored_models.MOST_LISTED", 0.5)
    status, output, said = gamrl("sample", hardly_trained, "-n", 20_000, "--format", "jsonl")
    rows = [json.loads(line) for line in output.splitlines()]
    assert status == 0 and len(rows) == 20_000 and "warning" not in said
    assert all(has_two_ones(row["text"]) for row in rows)
    assert sum(row["text"].endswith("1") for row in rows) / 20_000 == pytest.approx(0.85, abs=0.02)

    counts, printed = Counter(x["text"] for x in rows), {x["text"]: x["log_prob"] for x in rows}
    for text, count in counts.items():
        expected = 20_000 * math.exp(printed[text])
        assert abs(count - expected) < 4.5 * math.sqrt(expected) + 0.02 * expected + 3
    run = load_run(hardly_trained)
    density = torch.tensor(run.score(TEXTS, "target")).exp()
    assert float(density.sum()) == pytest.approx(1, abs=1e-6 if is_listed else 0.02)
    assert float((density - run.target().energy(SPACE).softmax(0)).abs().sum() / 2) < 0.05


def test_the_policy_is_still_there_to_be_asked_for(hardly_trained, gamrl):
    texts = gamrl("sample", hardly_trained, "-n", 500, "--model", "policy")[1].splitlines()
    assert texts == load_run(hardly_trained).sample(500, model="policy")
    assert sum(map(has_two_ones, texts)) < 250


def test_reinforce_gives_its_policy_and_says_so(tmp_path, gamrl):
    train(MotifTask("smoke", "101", length=5, energy="exact"), tmp_path, algorithm="reinforce")
    _, output, said = gamrl("sample", tmp_path, "-n", 30)
    assert "samples of the policy" in said and "reinforce does not aim at p" in said
    assert output == gamrl("sample", tmp_path, "-n", 30, "--model", "policy")[1]
    assert all("101" in x for x in gamrl("sample", tmp_path, "--model", "target")[1].split())


def test_an_energy_that_is_not_stored_is_asked_for(tmp_path, gamrl):
    task = EnergyTask(BITS, ones, 5, 5, max_updates=1)
    expected = 5 / (1 + math.exp(-0.7))
    texts = train(task, tmp_path).sample(4000)
    assert sum(x.count("1") for x in texts) / 4000 == pytest.approx(expected, abs=0.1)
    said = gamrl("sample", tmp_path)[2]
    assert "samples of the policy" in said and "--energy" in said
    output = gamrl("sample", tmp_path, "-n", 4000, "--energy", f"{__name__}:ones")[1]
    assert output.split() == texts
    assert gamrl("sample", tmp_path, "--model", "target")[0] == 2


def test_where_50_draws_are_too_few_it_says_what_remains(capsys):
    task = EnergyTask(BITS, lambda batch: 8 * ones(batch), 10, 10, max_updates=1)
    run = train(task, lr=1e-9)
    threshold = run.target().default.threshold
    assert 1 / 50 <= threshold.acceptance < 1 / 35
    space = every_sequence(2, 10, 10)
    density = torch.tensor(run.score(BITS.decode(space), "target")).exp()
    distance = float((density - (8 * ones(space)).softmax(0)).abs().sum() / 2)
    assert f"the total variation from p is about {distance:.2f}" in capsys.readouterr().err


def test_a_perfect_proposal_costs_one_draw_a_sample():
    log_p = torch.linspace(-3, 0, len(SPACE)).double().log_softmax(0)
    cover = Pool(SPACE, log_p + 7, torch.full_like(log_p, -math.log(len(SPACE))), len(SPACE))
    threshold = Pilot.of(cover, log_p, torch.empty(len(SPACE), 0).double()).default_threshold()
    assert (threshold.acceptance, threshold.total_variation) == pytest.approx((1, 0))
