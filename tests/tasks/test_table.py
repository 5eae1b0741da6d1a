"""Sampling in proportion to a table's rewards."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from gamrl_ray import Batch, TableTask, load_run, train
from gamrl_ray.energy.table import RewardTable
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU
from gamrl_ray.training.training import Training
from tests.sequences.test_readers import SAVINGS
from tests.support.toy import sweep_here

ALL = ["".join(x) for x in itertools.product("ACG", repeat=3)]
COMPLETE = {text: float(number % 7) for number, text in enumerate(ALL)}
SPARSE = {"".join(random.Random(n).choices("ACDEFGHIKL", k=6 + n % 4)): 1.0 + n for n in range(20)}
CLEAN = "seq,y\n007,1.5\nzoé,0\nnan,2E+1\n"


def task_of(rewards, folder, **options):
    (folder / "t.csv").write_text("seq,y\n" + "".join(f"{x},{y}\n" for x, y in rewards.items()))
    return TableTask(folder / "t.csv", "seq", "y", **options)


def test_only_a_listed_sequence_has_a_reward():
    table = RewardTable(Batch.of([[1, 0], [0], [1, 1]]).pack(2), torch.tensor([1.0, 2.0, 3.0]))
    found = table(Batch.of([[1, 1], [1], [1, 0, 0], [], [0], [0, 0], [1, 0]]))
    assert found.tolist() == [3, -math.inf, -math.inf, -math.inf, 2, -math.inf, 1]


@pytest.mark.parametrize("rewards", [COMPLETE, SPARSE], ids=["complete", "sparse"])
def test_the_policy_follows_the_rewards_and_its_figures_are_exact(rewards, tmp_path):
    train(task_of(rewards, tmp_path, max_updates=200, batch_size=64), tmp_path / "run")
    (tmp_path / "t.csv").unlink()
    run, total = load_run(tmp_path / "run"), sum(rewards.values())
    pairs = zip(rewards.values(), run.score(list(rewards)), strict=True)
    kl = sum(y / total * (math.log(y / total) - score) for y, score in pairs if y)
    assert run.metrics["kl"] == pytest.approx(kl, abs=1e-6) and kl < 0.02
    assert run.metrics["log_z"] == pytest.approx(math.log(total), abs=1e-12)
    assert run.metrics["exact"] == 1 and not run.record.warnings
    assert all(
        rewards[x] for x in run.sample(200, particles=4) + run.quasi_rejection(9, 2).sequences
    )


def test_every_reward_that_training_sees_is_counted(tmp_path):
    task, replicate, seen = task_of(COMPLETE, tmp_path, max_updates=60), Replicate(8, 0), []
    problem = task.evaluation(task.prepare(replicate, CPU), replicate, CPU).problem
    counted = replace(problem.target, energy=lambda x: seen.append(len(x)) or problem.target(x))
    counting = replace(problem, target=counted)
    summary = task.algorithms()["dpg_baseline"].run(Training(counting, task.schedule(), 0.01, 0))
    assert summary["energy_evaluations"] == sum(seen) + problem.validation_sample.draws > sum(seen)
    first = problem.target.prior.log_prob(problem.target.prior.sequences)
    assert first.tolist() == [-math.log(27)] * 27, "the first proposal knows no reward"


def test_it_is_swept_like_any_task(tmp_path):
    task = task_of(COMPLETE, tmp_path, max_updates=2, batch_size=8)
    done = sweep_here(task, tmp_path / "out", num_samples=4, eval_seeds=1)
    assert {x.algorithm for x in done} == {"dpg_off", "dpg_baseline"} and len(done) == 6


@pytest.mark.parametrize(
    "content",
    [
        *(saved(CLEAN) for saved in SAVINGS.values()),
        "Y;id;seq\n20;1;nan\n1.5;2;007\n0.0;3;zoé\n1.50;4;007\n",
    ],
)
def test_a_table_as_people_save_it_is_the_same_task(content, tmp_path):
    (tmp_path / "saved.csv").write_bytes(content.encode())
    clean = task_of({"007": 1.5, "zoé": 0, "nan": 20}, tmp_path)
    assert TableTask(tmp_path / "saved.csv", "seq", "y").id == clean.id


def test_a_sequence_may_be_spelled_like_a_summary_row(tmp_path):
    task = task_of({"AC": 1, "AG": 2, "MEAN": 4}, tmp_path)
    assert train(task, max_updates=1).metrics["log_z"] == pytest.approx(math.log(7))


def test_log_rewards_are_the_same_task_and_may_be_huge(tmp_path):
    logs = task_of({"a": math.log(2), "b": "-inf"}, tmp_path)
    assert replace(logs, reward=None, log_reward="y").id == task_of({"a": 2, "b": 0}, tmp_path).id
    huge = replace(task_of({"a": 5000, "b": 5000}, tmp_path), reward=None, log_reward="y")
    assert train(huge, max_updates=1).metrics["log_z"] == pytest.approx(5000 + math.log(2))


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("a,-1", "", "line 2: 'y' is -1, below 0"),
        ("a,1\nb,", "", "line 3: 'y' is missing"),
        ("a,NaN", "", "is missing"),
        ("a,inf", "", "not finite"),
        ("a,1e-999", "", "too small to hold"),
        ('a,"1,5"', "", "decimal point"),
        ("a,high", "", "not a number"),
        ("a,1\nb,2\na,3", "", "lines 2 and 4: 'a' has two different rewards"),
        ("a b,1\na  b,3", "--tokens words", "two different rewards"),
        ("a,1\nb,2.504\nTotal,3.5", "", "line 4: 'Total' sums up the rows above it"),
        ("a,1\nb,2\nmean,1.5", "", "line 4: 'mean' sums up"),
        ("a,0", "", "every reward is 0"),
        ("", "", "has no sequences"),
        ("a,1", "--reward z", "no column 'z'; the columns are 'seq', 'y'"),
        ("a,1", "--log-reward y", "either --reward or --log-reward"),
        ("a,1", "--algorithm distill", "upper bound"),
        ("a,1\nb,0", "--algorithm log_variance", "needs P(x) > 0"),
        ("a,1", "--swap-test validation", "needs data"),
    ],
)
def test_bad_input_gets_one_line(gamrl, tmp_path, rows, flags, message):
    (tmp_path / "t.csv").write_text(f"seq,y\n{rows}\n")
    arguments = ["--column", "seq", "--reward", "y", *flags.split(), "--out", tmp_path / "run"]
    status, _, messages = gamrl("train", "table", tmp_path / "t.csv", *arguments)
    assert status == 2 and message in messages and messages.count("\n") == 1
    assert not (tmp_path / "run").exists()
