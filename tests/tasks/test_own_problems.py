"""The data task, and energies written in Python."""

import math
import random
import runpy
from dataclasses import replace

import pytest
import torch

from gamrl_ray import Batch, DataTask, EnergyTask, UserError, load_run, train
from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.algorithms.dpg_off import DpgOff
from gamrl_ray.models.twists.stored import restore_policy
from gamrl_ray.results.records import Replicate
from gamrl_ray.runs.experiment import Experiment
from tests.support.enumeration import BITS, every_sequence

CPU = torch.device("cpu")
pytestmark = pytest.mark.xdist_group("own problems")


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    source, path = random.Random(0), tmp_path_factory.mktemp("data") / "words.txt"
    texts = ("".join(source.choices("abcd", k=source.randint(3, 6))) for _ in range(600))
    path.write_text("\n".join(texts))
    return path


def test_a_policy_meets_the_users_moment_and_requirement(words, tmp_path):
    task = DataTask(words, moment="ends:a=0.6", require="contains:b", hidden=16, max_updates=600)
    record = train(task, tmp_path, lr=0.02).record
    metrics = record.metrics
    assert not record.warnings
    assert metrics["moment_prior:ends:a"] == pytest.approx(0.25, abs=0.06)
    assert metrics["moment_ebm:ends:a"] == pytest.approx(0.6, abs=0.03)
    assert metrics["ce_ebm"] is None, "the requirement rules out some test sequences"
    run = load_run(tmp_path)
    samples = run.sample(3000)
    assert sum(text.endswith("a") for text in samples) / 3000 == pytest.approx(0.6, abs=0.04)
    assert sum("b" in text for text in samples) / 3000 > 0.97
    assert all("b" in text for text in run.quasi_rejection(1000, beta=2).sequences)


@pytest.fixture(scope="module")
def small(words):
    features = ("fraction:ab", "regex:^[a-d]")
    task = DataTask(words, feature=features, hidden=8, max_updates=5)
    return task, task.prepare(Replicate(100, 0), CPU)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_runs_on_data(small, name):
    task, prepared = small
    algorithm = Experiment(task).configured(name, 100, {})
    outcome = task.run(prepared, Replicate(100, 0), algorithm, (curve := []).append, CPU)
    assert outcome.metrics["updates"] == 5
    assert abs(curve[-1]["ce_validation"] - curve[0]["ce_validation"]) > 1e-6, "nothing was learned"
    texts, policy = task.splits.test, restore_policy(outcome.model, CPU)
    total = policy(task.codec(prepared).encode(texts)).sum().item()
    assert outcome.metrics["ce_policy"] == pytest.approx(-total / sum(len(x) + 1 for x in texts))
    assert "regex:^[a-d] is constant on D, at 1" in outcome.warnings


def test_a_policy_that_is_no_better_than_the_prior_is_warned_of(small):
    task, prepared = replace(small[0], policy="copy"), small[1]

    class Uphill(DpgOff):
        def loss(self, samples, scores, state):
            return -super().loss(samples, scores, state)

    outcome = task.run(prepared, Replicate(100, 0), Uphill(lr=0.02), lambda point: None, CPU)
    assert "further from p than the prior" in outcome.warnings[-1]
    assert outcome.metrics["kl"] == pytest.approx(outcome.metrics["kl_prior"], abs=1e-3)


def test_a_missed_moment_or_requirement_is_warned_of_with_the_cap(words):
    task = DataTask(
        words, moment="ends:a=0.65", require="contains:b", hidden=8, max_updates=3, policy="copy"
    )
    moment, requirement, cap = train(task, size=100).record.warnings
    assert "for ends:a, off its target of 0.65" in moment
    assert "break the requirement contains:b" in requirement and "cap of 3 updates" in cap


def test_an_unreachable_moment_is_warned_of_and_no_divergence_is_negative(tmp_path):
    (tmp_path / "numbers.txt").write_text("\n".join(map(str, range(1000, 9999, 13))))
    run = train(DataTask(tmp_path / "numbers.txt", moment="length=9", hidden=4, max_updates=5))
    assert "length cannot be met" in run.record.warnings[1]
    assert all(0 <= run.metrics[name] < 2e-3 for name in ("kl", "kl_prior", "kl_from_prior"))
    assert all(point["kl"] >= 0 for point in run.record.curve)


def test_a_runs_id_follows_the_data_and_not_its_file(words, tmp_path):
    copy = tmp_path / "copy.txt"
    copy.write_bytes(words.read_bytes().replace(b"\n", b"\r\n"))
    assert DataTask(copy, feature="length").id == DataTask(words, feature="length").id
    copy.write_text(words.read_text() + "\ndddddd")
    assert DataTask(copy, feature="length").id != DataTask(words, feature="length").id


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--feature=length", "--size=9999"], "more than the"),
        (["--feature=length", "--hidden=1000000"], "past the limit"),
        (["--feature=length", "--batch-size=1000000000000"], "past the limit"),
        (["--feature=length", "--threads=1000000"], "--threads must be"),
        ([], "at least one --feature"),
        (["--moment=ends:a"], "not SPEC=NUMBER"),
        (["--feature=contains:z"], "'z' is not in the vocabulary"),
        (["--feature=builtins:len", "--algorithm=distill"], "has none: use dpg_off"),
        (["--require=ends:a", "--algorithm=trajectory_balance", "--no-automata"], "needs P(x) > 0"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(gamrl, words, tmp_path, arguments, message):
    status, _, messages = gamrl("train", "data", words, *arguments, "--out", tmp_path / "run")
    assert status == 2 and message in messages and messages.count("\n") == 1
    assert not (tmp_path / "run").exists()


def ones(batch):
    return 0.7 * (batch.tokens == 1).sum(1)


class Coins:
    def sample(self, n, generator):
        return Batch((torch.rand(n, 5, generator=generator) < 0.4).long())

    def log_prob(self, batch):
        return torch.where(batch.tokens == 1, 0.4, 0.6).log().sum(1)


ENERGY = EnergyTask(BITS, ones, max_length=5, min_length=5, max_updates=150, log_bound=3.5)


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [("distill", {}), ("dpg_actor_critic", {}), ("dpg_off", {"prior": Coins(), "log_bound": None})],
)
def test_an_energy_of_the_users_is_learned(algorithm, changes):
    run, space = train(replace(ENERGY, **changes), algorithm=algorithm), every_sequence(2, 5, 5)
    assert run.metrics["log_z"] == pytest.approx(5 * math.log1p(math.exp(0.7)), abs=0.02)
    assert run.score(BITS.decode(space)) == pytest.approx(ones(space).log_softmax(0), abs=0.3)
    assert run.quasi_rejection(10, 2, log_energy=ones).total_variation < 0.01
    with pytest.raises(UserError, match="has changed since"):
        run.quasi_rejection(10, 2, log_energy=lambda batch: 2 * ones(batch))


@pytest.mark.parametrize(
    ("energy", "message"),
    [
        (lambda batch: None, "gave a NoneType"),
        (lambda batch: batch.tokens, "one number for each"),
        (lambda batch: ones(batch) * math.nan, "NaN"),
        (lambda batch: ones(batch) - math.inf, "none of 240,000 samples"),
    ],
)
def test_a_bad_energy_is_explained(energy, message):
    with pytest.raises(UserError, match=message):
        train(replace(ENERGY, log_energy=energy))


SOURCE = """
LIMIT = 1000
class Helper:
    def _is_long(self, batch):
        return batch.lengths > LIMIT
def energy(batch):
    return 1.0 * Helper()._is_long(batch)
"""


@pytest.mark.parametrize(("old", "new"), [("1000", "2000"), (">", ">="), ("1.0", "2.00")])
def test_an_edit_changes_the_id_even_where_no_probed_value_does(tmp_path, old, new):
    def id_of(source, name):
        (tmp_path / name).write_text(source)
        function = runpy.run_path(str(tmp_path / name), run_name="__main__")["energy"]
        return replace(ENERGY, log_energy=function).id

    assert id_of(SOURCE, "a.py") == id_of(SOURCE, "b.py")
    assert id_of(SOURCE, "a.py") != id_of(SOURCE.replace(old, new), "c.py")
