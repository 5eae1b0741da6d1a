"""What `make test-gpu` checks, on a pretend GPU."""

import subprocess
from dataclasses import replace

import pytest
import torch

from gamrl_ray import EnergyTask
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.runs.experiment import Experiment
from gamrl_ray.seeding import stream
from tests.gpu import cases, networks
from tests.gpu.pretend import pretend_gpu
from tests.support.enumeration import BITS, random_network
from tests.support.toy import ROOT, ended, start_sweep

ONE_GPU = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x[1:].numpy(),
        lambda x: torch.rand(1, device=x.device, generator=stream(0, "test")),
        lambda x: torch.rand(1, generator=stream(0, "test", x.device)),
        lambda x: random_network().to(x.device)(BITS.encode(["0"])),
        lambda x: random_network().to(x.device)(BITS.encode(["0"]).to(x.device)).backward(),
    ],
)
def test_the_pretend_gpu_catches_what_a_real_one_would(mistake):
    with pretend_gpu() as gpu, pytest.raises((RuntimeError, TypeError), match=r"device|cudnn"):
        mistake(torch.ones(3, device=gpu))


@pytest.mark.parametrize("name", networks.CASES)
def test_a_network_agrees_with_the_cpu(name):
    with pretend_gpu():
        assert set(networks.check(*networks.CASES[name][:3], 64)) == {"cpu", "cuda"}


@pytest.mark.parametrize("name", cases.CASES)
def test_a_task_agrees_with_the_cpu(name, tmp_path):
    with pretend_gpu():
        assert set(cases.check(cases.CASES[name], tmp_path, most_on_cpu=1)) == {"cpu", "cuda"}


def test_a_driver_without_a_gpu_never_calls_an_energy_that_needs_one():
    task = EnergyTask(BITS, lambda batch: batch.tokens.cuda().sum(1), 3, function_device="cuda")
    assert task.id != replace(task, log_energy=lambda batch: -batch.tokens.cuda().sum(1)).id
    assert Experiment(task).configured("dpg_off", 8, {}).lr


def test_the_motif_sweep_and_its_tables_run_on_it(tmp_path):
    words = "--preset smoke --motif 10110 --length 8 --sizes 50 --num-samples 2 --eval-seeds 1"
    words += " --max-updates 10"
    task = "tests.gpu.pretend:MotifOnPretendGpu"
    driver = start_sweep(*words.split(), "--out", tmp_path, task=task, **ONE_GPU)
    status, output = ended(driver)
    assert status == 0 and "warning" not in output, output
    runs = SweepFolder(tmp_path).ranking(print).runs()
    assert [run.provenance["device"] for run in runs] == ["pretend GPU"] * 4
    assert "CE dpg / distill" in (tmp_path / "tables/ratios.md").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_gpu_checks_do_not_pass():
    result = subprocess.run(["make", "test-gpu"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode and "finds no GPU" in result.stderr
