"""Programs that follow the released docs, which must keep working."""

import runpy

import pytest

ALGORITHM = """
from dataclasses import dataclass

from gamrl_ray import LogRange, MotifTask, OffPolicy, option, train

@dataclass(frozen=True)
class DpgTempered(OffPolicy):
    power: float = option(0.9, "flattens the weights, at the price of a bias", least=0.1)

    def space(self):
        return super().space() | {"power": LogRange(0.5, 1.0)}

    def train(self, training):
        for pool, _ in self.pools(training):  # rounds, swaps and stopping
            for rows in training.minibatches(pool.weights**self.power):
                training.descend(-training.policy(pool.batch[rows]).mean())


task = MotifTask("smoke", "101", length=6, energy="exact", max_updates=200)
metrics = train(task, algorithm=DpgTempered).metrics
print(metrics["kl"] / metrics["kl_prior"])
"""
TASK = """
from dataclasses import dataclass

import torch

from gamrl_ray import Bundle, Layout, Outcome, Quantity, Task, Tunable, seeding, train

@dataclass(frozen=True)
class Noise(Task):
    name = "noise"
    ALGORITHMS = {"plain": Tunable()}

    def default_sizes(self):
        return (1,)

    def default_algorithms(self):
        return ("plain",)

    def layout(self):
        loss = Quantity("loss", "loss")
        return Layout(loss, True, "size", [], [], league=[loss], baseline="plain", curves=[])

    def prepare(self, replicate, device):
        return Bundle({"base": torch.rand(1, generator=seeding.stream(0, "base")).item()})

    def run(self, prepared, replicate, algorithm, report, device):
        report({"step": 0, "loss": 1.0})
        return Outcome({"loss": prepared.info["base"]}, exhibits=[])


expected = torch.rand(1, generator=seeding.stream(0, "base")).item()
print(abs(train(Noise()).metrics["loss"] - expected))
"""
MATCHING_TASK = """
from dataclasses import dataclass

from gamrl_ray import MatchingTask, MotifTask, train

INNER = MotifTask("smoke", "101", length=5, energy="exact")

@dataclass(frozen=True)
class Wrapped(MatchingTask):
    name = "wrapped"
    variants, layout, prepare = INNER.variants, INNER.layout, INNER.prepare

    def default_sizes(self):
        return (50,)

    traits, default_schedule, evaluation = INNER.traits, INNER.default_schedule, INNER.evaluation

metrics = train(Wrapped(max_updates=200)).metrics
print(metrics["kl"] / metrics["kl_prior"])
"""


@pytest.mark.parametrize(
    ("program", "most"),
    [(ALGORITHM, 0.2), (TASK, 1e-12), (MATCHING_TASK, 0.2)],
    ids=["algorithm", "task", "matching"],
)
def test_it_runs_unchanged(program, most, tmp_path, capsys):
    (tmp_path / "program.py").write_text(program)
    runpy.run_path(str(tmp_path / "program.py"), run_name="__main__")
    assert 0 <= float(capsys.readouterr().out) < most
