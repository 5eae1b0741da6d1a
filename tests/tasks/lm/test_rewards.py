"""Rewards on a tiny model, against the exact optimum."""

import csv
import itertools
import math
from dataclasses import replace

import pytest
import torch

from gamrl_ray import LmTask, UserError, batched, load_run, train
from gamrl_ray.evaluation.rewards import best_of, draws_a_sample
from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.tasks.lm.stored import StoredLm
from tests.support.lm_space import LENGTH, ROWS, SPACE, TEXTS, log_prior
from tests.support.tiny_lm import tiny_model
from tests.support.toy import sweep_here

BETA = 0.5


def reward(text, prompt):
    return text.count("c") - 0.5 * text.count("a") + len(prompt)


REWARD = f"{__name__}:reward"


def exact(run, model, text="", prompt=(3,), beta=BETA):
    """The rewards, and the logarithms of the prior, of p and of π."""
    rewards, prior = (
        torch.tensor([reward(x, text) for x in TEXTS]).double(),
        log_prior(model, prompt),
    )
    policy = torch.tensor(run.given(text).score(ROWS)).double()
    return rewards, prior, (prior + rewards / beta).log_softmax(0), policy


def kl(first, second):
    return float(first.exp() @ (first - second))


def test_the_figures_are_the_exact_ones(tiny, tmp_path):
    train(LmTask(tiny, LENGTH, reward=REWARD, kl_coef=BETA), tmp_path, size=4000)
    run = load_run(tmp_path)
    rewards, prior, target, policy = exact(run, tiny)
    below = [prior.exp()[rewards <= each].sum() ** 4 for each in rewards.unique()]
    expected = {
        "reward": policy.exp() @ rewards,
        "reward_prior": prior.exp() @ rewards,
        "reward_target": target.exp() @ rewards,
        "reward_best_of_4": torch.tensor([0, *below]).diff() @ rewards.unique(),
        "kl": kl(target, policy),
        "kl_reverse": kl(policy, target),
        "kl_from_prior": kl(policy, prior),
        "kl_target_from_prior": kl(target, prior),
        "log_z": (prior + rewards / BETA).logsumexp(0),
    }
    for name, value in expected.items():
        assert run.metrics[name] == pytest.approx(
            float(value), abs=4 * run.metrics[f"{name}_error"] + 0.005
        )
        assert run.metrics[f"{name}_error"] < 0.08
    assert kl(policy, target) < 0.05 * kl(prior, target)
    assert 0 < run.metrics["reward_calls"] < 2 * len(set(TEXTS))
    (frontier,) = (each["rows"] for each in run.record.exhibits if "frontier" in each["title"])
    for beta, moved, mean, *_ in frontier[2:-2]:
        optimum = exact(run, tiny, beta=beta)[2]
        assert (moved, mean) == pytest.approx(
            (kl(optimum, prior), float(optimum.exp() @ rewards)), abs=0.12
        )
    mean = sum(reward(text, "") for text in run.sample(2000)) / 2000
    assert mean == pytest.approx(float(expected["reward_target"]), abs=0.12)


@pytest.mark.parametrize("algorithm", ["ppo", "rloo", "grpo"])
def test_rl_reaches_the_exact_frontier(tiny, algorithm):
    task = LmTask(tiny, LENGTH, reward=REWARD, kl_coef=BETA, policy="copy", batch_size=128)
    prepared = task.prepare(Replicate(64, 0, phase="search"), CPU)
    config = replace(task.algorithms()[algorithm], lr=5e-3)
    model = task.run(
        prepared, Replicate(12_000, 0, phase="search"), config, lambda point: None, CPU
    ).model
    policy = StoredLm(model, task.snapshots, task._base(CPU)).trained.log_prob(SPACE)
    rewards, prior = torch.tensor([reward(x, "") for x in TEXTS]).double(), log_prior(tiny)
    # Standardising changes GRPO's β.
    betas = torch.linspace(0.2, 0.8, 31) if algorithm == "grpo" else [BETA]
    assert min(kl(policy, (prior + rewards / x).log_softmax(0)) for x in betas) < 0.05
    assert kl(prior, (prior + rewards / BETA).log_softmax(0)) > 0.5


def test_a_reward_combines_with_a_requirement_and_a_moment(tiny):
    options = {"require": "not:contains:b", "moment": "starts:c=0.3", "kl_coef": BETA}
    run = train(LmTask(tiny, LENGTH, reward=REWARD, **options), size=4000)
    texts = run.sample(2000)
    assert not any("b" in text for text in texts) and run.metrics["kl_reverse"] < 0.15
    assert sum(text.startswith("c") for text in texts) / 2000 == pytest.approx(0.3, abs=0.05)


def test_a_models_score_reads_the_prompt_and_guides_a_policy_that_is_normalised(tiny, tmp_path):
    from transformers import AutoModelForSequenceClassification

    judge = tiny_model(tmp_path, seed=1, id2label={0: "bad", 1: "good"})
    run = train(LmTask(tiny, LENGTH, "c", reward=f"score:{judge}:good"), size=1024)
    logits = AutoModelForSequenceClassification.from_pretrained(judge)(
        torch.tensor([[6, 0, 6]])
    ).logits
    found = run.target().energy.rewards(run.stored.model("prior").in_context(Batch.of([[0, 6]])))
    assert float(found) == pytest.approx(logits.softmax(1)[0, 1].item(), abs=1e-5)
    assert sum(map(math.exp, run.score(ROWS))) == pytest.approx(1, abs=1e-4)
    assert run.stored.lm.guide.scores.starts.tolist() == [0, 1, 2]
    assert run.metrics["reward"] > run.metrics["reward_prior"] + 0.05


def test_a_black_box_moment_is_met_by_the_policy(tiny):
    run = train(LmTask(tiny, LENGTH, moment=f"{__name__}:has_c=0.9"), size=2000)
    share = torch.tensor(run.score(ROWS)).exp() @ torch.tensor([*map(has_c, TEXTS)]).float()
    assert float(share) == pytest.approx(0.9, abs=0.04)


def has_c(text):
    return "c" in text


@batched
def raises(texts):
    return [1 / (text != "ab") for text in texts]


def not_a_number(text):
    return math.nan if text == "ab" else 0.0


@pytest.mark.parametrize(
    ("name", "cause"), [("raises", "ZeroDivisionError"), ("not_a_number", "nan")]
)
def test_a_reward_that_fails_stops_the_run_with_the_text(tiny, name, cause):
    with pytest.raises(UserError, match=f"{cause}.* for 'ab'($|;)"):
        train(LmTask(tiny, LENGTH, reward=f"{__name__}:{name}"), size=2000)


def test_a_trial_trains_on_the_bank_without_running_the_model(tiny, monkeypatch):
    task, replicate = LmTask(tiny, LENGTH, reward=REWARD), Replicate(512, 0, phase="search")
    prepared, calls, during, call = task.prepare(replicate, CPU), [], [], Causal._call
    monkeypatch.setattr(Causal, "_call", lambda *given: calls.append(1) or call(*given))
    outcome = task.run(
        prepared, replicate, task.algorithms()["dpg"], lambda _: during.append(len(calls)), CPU
    )
    assert outcome.metrics["updates"] and set(during) == {0} and calls


def test_a_sweep_compares_them_on_unseen_prompts(tiny, tmp_path, gamrl):
    (path := tmp_path / "prompts.txt").write_text(
        "\n".join(map("".join, itertools.product("abc", repeat=2)))
    )
    budget = {"sizes": [128], "num_samples": 4, "eval_seeds": 1, "tuning_seeds": 1}
    task = LmTask(tiny, LENGTH, prompts=path, reward=REWARD)
    sweep_here(task, tmp_path / "sweep", algorithms=["dpg,grpo"], grid=["kl_coef=0.3,1"], **budget)
    assert gamrl("tables", tmp_path / "sweep")[0] == 0
    with (tmp_path / "sweep/tables/league.csv").open() as file:
        assert [float(row["kl_reverse_unseen"]) >= 0 for row in csv.DictReader(file)] == [True] * 4
    page = (tmp_path / "sweep/tables/report.html").read_text()
    assert all(
        x in page for x in ("Reward against KL", "best of 4", "Samples after the first prompts")
    )


def test_best_of_n_is_the_mean_over_all_choices():
    rewards = [0.3, -1.0, 2.0, 2.0, 0.0]
    choices = list(map(max, itertools.combinations(rewards, 3)))
    assert best_of(torch.tensor(rewards), 3) == pytest.approx(sum(choices) / len(choices))


def test_rejection_takes_as_many_draws_as_a_requirement_is_rare():
    log_energy = torch.tensor([0.0, 0.0] + [-math.inf] * 8).double()
    pool = Pool(Batch.of([[0]] * 10), log_energy, torch.zeros(10).double(), 10)
    assert draws_a_sample(pool, pool.log_proposal) == pytest.approx(5)
