"""Work that carries on from any checkpoint gives the undisturbed result."""

from dataclasses import asdict, replace

import pytest
import torch

from gamrl_ray import LmTask, MotifTask, checkpoints, progress, train
from gamrl_ray.checkpoints import Checkpoints, checkpointing, read_checkpoint
from gamrl_ray.models.optimiser import Optimiser
from gamrl_ray.results.records import Setting
from gamrl_ray.runs.executing import prepare, run_setting
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.seeding import CPU
from tests.gpu import cases
from tests.support.tiny_lm import tiny_model
from tests.support.toy import timeless

MOTIF = MotifTask("smoke", "10110", 8)
TRIALS = {
    "swaps": (lambda folder: MOTIF, "dpg_off", 100),
    "accepted samples": (lambda folder: MOTIF, "distill", 100),
    "a critic": (lambda folder: MOTIF, "dpg_actor_critic", 100),
    "a twist": (lambda folder: replace(MOTIF, policy="twisted", automata=False), "f_dpg", 100),
    "a warm-up": (lambda folder: replace(MOTIF, preset="compact", max_updates=100), "dpg_on", 20),
    "dropout": (lambda folder: replace(cases._data(folder), round_updates=10), "dpg_off", 100),
    "bleu": (lambda folder: replace(cases._bleu(folder), max_updates=3), "reinforce_value", 90),
    "lm": (lambda folder: LmTask(tiny_model(folder), 3, require="word:ab"), "dpg_off", 256),
}


@pytest.fixture
def updates(monkeypatch):
    counted, step = [], Optimiser.step
    monkeypatch.setattr(Optimiser, "step", lambda *given: counted.append(step(*given)))
    return counted


def attempt(work, updates, stored=None, path=None):
    """Its result, the checkpoints that it saved, and its number of updates."""
    saved, before = [], len(updates)
    if stored is not None:
        stored.write(path)
        stored = read_checkpoint(path, print)
    with checkpointing(Checkpoints(saved.append, stored, seconds=0 if path is None else 1e9)):
        return work(), saved, len(updates) - before


def arrays(bundle):
    return {name: array.tobytes() for name, array in bundle.arrays.items()}


@pytest.mark.parametrize("name", TRIALS)
def test_a_prior_and_a_trial_carry_on_exactly(name, tmp_path, updates):
    make, algorithm, size = TRIALS[name]
    task, path = make(tmp_path), tmp_path / "checkpoint"
    setting = Setting(size, algorithm, 0, asdict(task.algorithms()[algorithm]), task.variants()[0])

    def preparing():
        return prepare(Experiment(task), setting, CPU)

    prepared, saved, whole = attempt(preparing, updates)
    if name in ("swaps", "dropout", "bleu"):
        again, _, rest = attempt(preparing, updates, saved[2 * len(saved) // 3], path)
        assert arrays(again) == arrays(prepared) and 0 < rest < whole / 2

    def running():
        return run_setting(Experiment(task), setting, prepared, CPU, lambda point: None)

    (record, model), saved, whole = attempt(running, updates)
    (again, same), _, rest = attempt(running, updates, saved[len(saved) // 2], path)
    assert 0 < rest < whole and len(again.curve) == len(record.curve)
    if name == "lm":  # whose traces are computed again, in other batches
        assert again.metrics["kl"] == pytest.approx(record.metrics["kl"], abs=1e-3)
    else:
        assert timeless(again) == timeless(record) and arrays(same) == arrays(model)


@pytest.mark.parametrize("damage", [None, lambda x: x[:-9], lambda x: x[:-1] + bytes([x[-1] ^ 1])])
def test_a_single_run_carries_on_and_leaves_nothing_behind(tmp_path, updates, capsys, damage):
    def interrupt(point):
        if point["step"] == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(MOTIF, tmp_path, watch=interrupt, checkpoint_seconds=0)
    (path,) = tmp_path.glob("checkpoints/*/policy.safetensors")
    path.write_bytes((damage or bytes)(path.read_bytes()))
    updates.clear()
    run = train(MOTIF, tmp_path)
    assert len(updates) == (30 if damage else 10) and (
        "damaged" in capsys.readouterr().err
    ) == bool(damage)
    assert timeless(run.record) == timeless(train(MOTIF).record)
    assert {each.name for each in tmp_path.glob("[!.]*")} == {"result.json", "model.safetensors"}


def test_an_algorithm_with_a_loop_of_its_own_saves_nothing(updates):
    setting = Setting(50, "distill_cyclic", 0, {}, "10110")
    prepared = prepare(Experiment(MOTIF), setting, CPU)
    _, saved, made = attempt(
        lambda: run_setting(Experiment(MOTIF), setting, prepared, CPU, print), updates
    )
    assert made == 30 and not saved


def test_costly_checkpoints_come_less_often(monkeypatch):
    clock, saves = [0.0], []
    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: clock[0])
    for cost in (0.1, 3.0):

        def save(bundle, cost=cost):
            clock[0] += cost
            saves.append(cost)

        with checkpointing(Checkpoints(save, _saved=clock[0])):
            loop = checkpoints.begin_loop([torch.zeros(1)])
            for _ in range(1000):
                clock[0] += 1
                loop.offer(checkpoints.Bundle)
    assert saves.count(0.1) == 33 and saves.count(3.0) == 10


def test_every_slow_stage_speaks(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    said = []
    with progress.showing(said.append):
        train(MOTIF).quasi_rejection(3, 2.0)
    for stage in ("fitting the prior", "fitting λ", "drawing samples of p", "quasi-rejection"):
        assert any(line.startswith(stage) for line in said), stage
