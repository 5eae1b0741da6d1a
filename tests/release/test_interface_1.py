"""Programs that were written against release 1.0. They never change."""

import subprocess
import sys

import pytest

ALGORITHM = """
from dataclasses import dataclass

from gamrl_ray import MotifTask, train
from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.algorithms.base import OffPolicy
from gamrl_ray.options import LogRange, option


@dataclass(frozen=True)
class DpgTempered(OffPolicy):
    power: float = option(0.9, "flattens the weights, at the price of a bias", least=0.1)

    def space(self):
        return super().space() | {"power": LogRange(0.5, 1.0)}

    def train(self, training):
        for pool, _ in self.pools(training):  # rounds, swaps and stopping
            for rows in training.minibatches(pool.weights**self.power):
                training.descend(-training.policy(pool.batch[rows]).mean())


ALGORITHMS["dpg_tempered"] = DpgTempered()
print(train(MotifTask("smoke"), algorithm="dpg_tempered").metrics["kl"])
"""
TASK = """
from dataclasses import dataclass

import torch

from gamrl_ray import seeding, train
from gamrl_ray.layout import Layout, Quantity
from gamrl_ray.options import Tunable
from gamrl_ray.records import Replicate
from gamrl_ray.storage import Bundle
from gamrl_ray.tasks import TASKS
from gamrl_ray.tasks.base import Outcome, Task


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

    def prepare(self, replicate: Replicate, device):
        return Bundle({"base": torch.rand(1, generator=seeding.stream(0, "base")).item()})

    def run(self, prepared, replicate, algorithm, report, device):
        report({"step": 0, "loss": 1.0})
        return Outcome({"loss": prepared.info["base"]}, exhibits=[])


print(train(Noise()).metrics["loss"])
"""
MATCHING_TASK = """
from dataclasses import dataclass

from gamrl_ray import train
from gamrl_ray.algorithms.problem import Problem, Schedule, Traits
from gamrl_ray.tasks.assessment import Study
from gamrl_ray.tasks.matching import MatchingTask
from gamrl_ray.tasks.motif import MotifTask

INNER = MotifTask("smoke", "101", length=5, energy="exact")


@dataclass(frozen=True)
class Wrapped(MatchingTask):
    name = "wrapped"
    variants, layout, prepare = INNER.variants, INNER.layout, INNER.prepare

    def default_sizes(self):
        return (50,)

    def traits(self):
        return Traits(bounded=False, positive=False, fitted_to_data=False)

    def default_schedule(self):
        return Schedule(max_updates=50)

    def study(self, prepared, replicate, device):
        inner = INNER.study(prepared, replicate, device)
        return Study(inner.problem, inner.reference)


print(train(Wrapped()).metrics["kl"])
"""


@pytest.mark.parametrize(
    ("program", "most"),
    [(ALGORITHM, 20), (TASK, 1), (MATCHING_TASK, 0.5)],
    ids=["algorithm", "task", "matching"],
)
def test_it_runs_unchanged(program, most, tmp_path):
    (tmp_path / "program.py").write_text(program)
    assert 0 < float(subprocess.check_output([sys.executable, tmp_path / "program.py"])) < most
