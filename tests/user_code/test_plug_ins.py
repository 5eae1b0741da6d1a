"""A user's own loss, network and task, from a file or a script."""

import importlib
import json
import runpy
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

import pytest

from gamrl_ray import MotifTask, OffPolicy, UserError, check, load_run, train
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.user_code.fingerprints import plug_in_fingerprint
from tests.support.toy import ROOT, outcomes, sweep_here

MODULE = """
from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import nn

from gamrl_ray import Network, OffPolicy, option

SCALE = 1.0
SQUASH = nn.Softplus(beta=1.0)


def gap(samples, scores):
    return scores.sequences - samples.log_target


@dataclass(frozen=True)
class MyLoss(OffPolicy):
    needs_positive_energy = True
    weight: float = option(1.0, "scales the loss")
    style: Literal["a", "b"] = "a"

    @property
    def _factor(self):
        return 2 * self.weight

    def loss(self, samples, scores, state):
        return SCALE * self._factor * gap(samples, scores).var() + SQUASH(scores.sequences[0] * 0)


class Gru(Network):
    def build(self):
        self.embedding = nn.Embedding(self.symbols + 1, 8)
        self.gru = nn.GRU(8, self.architecture.hidden)

    def features(self, inputs):
        return self.gru(self.embedding(inputs))[0]
"""
OPTIONS = {"preset": "smoke", "motif": "0110", "length": 6, "max_updates": 3}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
SMALL = {"sizes": [20], "eval_seeds": 1}


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes mymodule.py in the current folder, with an edit if one is given, and imports it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        assert old in MODULE
        (tmp_path / "mymodule.py").write_text(MODULE.replace(old, new))
        sys.modules.pop("mymodule", None)
        return importlib.import_module("mymodule")

    yield write
    sys.modules.pop("mymodule", None)


def python(*arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        (".var()", ".std()", True),
        ("SCALE = 1.0", "SCALE = 2.0", True),
        ("sequences - samples", "sequences + samples", True),
        ("beta=1.0", "beta=2.0", True),
        ("nn.Softplus(beta=1.0)", "nn.Tanh()", True),
        ("2 * self", "3 * self", True),
        ("option(1.0", "option(2.0", True),
        ("import Network, OffPolicy,", "import Network, OnPolicy as OffPolicy,", True),
        ("SCALE = 1.0", "# a comment\n\nSCALE = 1.0", False),
        ("nn.GRU", "nn.RNN", False),
    ],
)
def test_the_fingerprint_follows_all_that_a_loss_runs(module, old, new, matters):
    before = plug_in_fingerprint(module().MyLoss)
    assert (plug_in_fingerprint(module(old, new).MyLoss) != before) == matters


def test_an_edit_makes_only_that_methods_runs_stale(module, tmp_path):
    module()
    out, said = tmp_path / "sweep", []
    settings = SMALL | {"algorithms": ["dpg_off", "mymodule:MyLoss"], "num_samples": 4}
    sweep_here(MotifTask(**OPTIONS), out, **settings)
    before = SweepFolder(out).ranking(print).runs()
    module(".var()", ".std()")
    ran = sweep_here(MotifTask(**OPTIONS), out, say=said.append)
    assert Counter(x.algorithm for x in ran) == {"mymodule:MyLoss": 3}
    assert any("code behind mymodule:MyLoss has changed" in each for each in said)
    after = SweepFolder(out).ranking(print).runs()
    assert after[:3] == before[:3] and not {x.run_id for x in after[3:]} & {
        x.run_id for x in before
    }
    module()
    assert sweep_here(MotifTask(**OPTIONS), out) == []
    assert SweepFolder(out).ranking(print).runs() == before


def test_the_fingerprint_follows_a_dotted_name(module, tmp_path, monkeypatch):
    (tmp_path / "mypackage").mkdir()
    (tmp_path / "mypackage/__init__.py").touch()
    (tmp_path / "mypackage/helpers.py").write_text("SCALE = 1.0")
    loss = module("import Literal", "import Literal\nimport mypackage.helpers")
    exec("def gap(*_): return mypackage.helpers.SCALE", vars(loss))
    before = plug_in_fingerprint(loss.MyLoss)
    monkeypatch.setattr(loss.mypackage.helpers, "SCALE", 2.0)
    assert plug_in_fingerprint(loss.MyLoss) != before


@pytest.mark.parametrize(
    "space",
    [
        {"fix": ["network=mymodule:Gru"]},
        {"search": ["network=lstm,mymodule:Gru"], "sampler": "grid", "fix": ["lr=0.01"]},
    ],
)
def test_an_edit_of_a_network_that_the_space_names_is_seen(module, tmp_path, space):
    settings = SMALL | space | {"algorithms": ["dpg_on"], "num_samples": 2}
    module()
    sweep_here(MotifTask(**OPTIONS), tmp_path / "out", **settings)
    cached = set(tmp_path.glob("out/cache/*"))
    module("nn.GRU", "nn.RNN")
    assert len(sweep_here(MotifTask(**OPTIONS), tmp_path / "out", **settings)) == 3
    assert set(tmp_path.glob("out/cache/*")) > cached


def test_an_algorithms_field_is_not_the_tasks_setting_of_that_name(module):
    loss = module("    style:", "    hidden: int = 4\n    max_updates: int = 1\n    style:").MyLoss
    own, usual = (train(MotifTask(**OPTIONS), size=20, algorithm=x) for x in (loss, "dpg_off"))
    assert (own.metrics["ce_prior"], own.metrics["updates"]) == (usual.metrics["ce_prior"], 3)


def test_a_misspelt_space_or_an_unnamed_setting_is_refused(module, tmp_path):
    loss = module(
        "    @property", "    def space(self): return {'wait': None}\n    @property"
    ).MyLoss
    for algorithm, message in {loss: "names the setting 'wait'", "dpg_off(0.1)": "by name"}.items():
        with pytest.raises(UserError, match=message):
            sweep_here(MotifTask(**OPTIONS), tmp_path / "out", algorithms=[algorithm])


def test_names_tell_classes_and_instances_apart_and_can_be_given_again(module):
    task, loss = Experiment(MotifTask()), module().MyLoss
    names = [
        task.adopt(each)
        for each in (loss, loss(), loss(weight=2.0), type(task.algorithm("dpg_off"))(lr=0.5))
    ]
    assert names == [*["mymodule:MyLoss"] * 2, "mymodule:MyLoss(weight=2.0)", "dpg_off(lr=0.5)"]
    assert Experiment(MotifTask()).algorithm(names[2]) == loss(weight=2.0)


class Undecorated(OffPolicy):
    lr: float = 0.5


@dataclass(frozen=True)
class PerSequence(OffPolicy):
    def loss(self, samples, scores, state):
        return -scores.sequences


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (Undecorated, "needs @dataclass"),
        (PerSequence, "must give one number"),
        (OffPolicy, "needs a method loss"),
        (dict, "is not an algorithm"),
        ("json:loads", "is not an algorithm"),
        ("nowhere:Loss", "cannot import"),
        ("gamrl_ray:Tunable", "does not suit motif"),
    ],
)
def test_a_bad_algorithm_is_explained(algorithm, message):
    with pytest.raises(UserError, match=message):
        train(MotifTask(**OPTIONS), algorithm=algorithm)


def test_the_contract_suite_passes_sound_methods_and_names_a_fault(module, gamrl):
    assert len(check(runpy.run_path(ROOT / "sweeps/log_variance_sweep.py")["LogVariance"])) == 4
    module()
    assert gamrl("check", "mymodule:Gru")[1].count("ok: ") == 4
    with pytest.raises(AssertionError, match="total variation"):
        check(module("sequences - samples", "sequences + samples").MyLoss)
    module("self.embedding(inputs)", "self.embedding(inputs.flip(0))")
    status, _, messages = gamrl("check", "mymodule:Gru")
    assert status == 1 and "look ahead" in messages


def test_a_stored_network_is_the_users_code_like_any_other(module, gamrl, tmp_path):
    module()
    words = ["--network=mymodule:Gru", "--algorithm=mymodule:MyLoss", "--weight=3", "--out=run"]
    assert gamrl("train", "motif", *FLAGS, *words)[0] == 0
    assert load_run("run").record.setting.params["weight"] == 3
    assert "mymodule:Gru" in gamrl("sample", "run")[2]
    module("[0]", "[0].relu()")
    assert "has changed since" in gamrl("sample", "run")[2]
    (tmp_path / "run/mymodule.py").write_text(MODULE)
    script = "import gamrl_ray as g, pytest; pytest.raises(g.UserError, g.load_run('.').sample, 1)"
    python("-c", f"{script}; g.load_run('.', trust='mymodule').sample(1)", cwd=tmp_path / "run")


SCRIPT = """
import os, sys
sys.path.insert(0, "elsewhere")
from mymodule import Gru, MyLoss
os.remove("elsewhere/mymodule.py")

from gamrl_ray import MotifTask, OffPolicy, run_sweep
from gamrl_ray.algorithms import ALGORITHMS

class InScript(OffPolicy):
    def train(self, training):
        for pool, _ in self.pools(training):
            for rows in training.minibatches(pool.weights):
                training.descend(-training.policy(pool.batch[rows]).mean())

ALGORITHMS["registered"] = InScript(lr=0.01)
result = run_sweep(
    MotifTask(**OPTIONS, network=Gru), sizes=[20], eval_seeds=1, num_samples=6, out="sweep",
    algorithms=[MyLoss(weight=2.0), "registered", type("Local", (InScript,), {})],
)
print(result.runs.groupby("algorithm")["status"].apply(list).to_json())
print({name: len(study.trials) for name, study in result.studies.items()})
"""


def test_plug_ins_reach_workers_that_lack_the_file(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/mymodule.py").write_text(MODULE)
    statuses, studies = python(
        "-B", "-c", f"OPTIONS = {OPTIONS}\n{SCRIPT}", cwd=tmp_path
    ).stdout.splitlines()
    names = ["mymodule:MyLoss(weight=2.0)", "registered", "Local"]
    assert json.loads(statuses) == {name: ["ok"] * 3 for name in names}
    assert studies == str({f"20/{name}": 2 for name in names})


def test_a_config_repeats_a_sweep_and_its_winner_runs_again(module, gamrl, without_ray):
    module()
    settings = SMALL | {"algorithms": ["mymodule:MyLoss"], "num_samples": 3, "sampler": "qmc"}
    settings |= {"search": ["MyLoss.weight=0.5..2", "batch_size=8,16"], "fix": ["swap_test=never"]}
    sweep_here(MotifTask(**OPTIONS), "first", **settings)
    assert gamrl("sweep", "--config", "first/config.yaml", "--out", "second")[0] == 0

    def results(folder):
        return {key: (x[0], x[2]["kl"]) for key, x in outcomes(folder).items()}

    assert results("first") == results("second")
    winner = load_run("first").record
    assert gamrl("train", "--from", "first", "--out", "again")[0] == 0
    again = load_run("again").record
    assert (again.run_id, again.metrics["kl"]) == (winner.run_id, winner.metrics["kl"])
    words = ["--seed=7", "--weight=5", "--batch-size=4", "--max-updates=1", "--out=changed"]
    assert gamrl("train", "--from", "first", *words)[0] == 0
    changed = load_run("changed").record
    assert changed.setting.params == winner.setting.params | {
        "weight": 5,
        "batch_size": 4,
        "max_updates": 1,
    }
    assert (changed.setting.seed, changed.metrics["updates"]) == (7, 1)


def test_a_users_task_runs_from_the_command_line(gamrl, tmp_path):
    words = ["tests.support.toy:ToyTask", "--label=mine", "--lr=0.007", "--out", tmp_path]
    status, output, _ = gamrl("train", *words)
    assert status == 0 and json.loads(output)["loss"] == json.loads(output)["base"]
