"""Real faults, in real sweeps on Ray."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from gamrl_ray import UserError, run_sweep
from gamrl_ray.results.folder import SweepFolder
from tests.support.toy import ROOT, ToyTask, ended, outcomes, start_sweep, sweep_here, wait_until


def starts(controls):
    return (controls / "starts").read_text().split() if (controls / "starts").exists() else []


@pytest.mark.soak
def test_a_sweep_survives_killed_workers_a_killed_driver_and_ctrl_c(tmp_path, gamrl):
    calm, rough = tmp_path / "calm", tmp_path / "rough"
    arguments = ["--controls", tmp_path, "--out", rough, "--num-samples=12", "--tuning-seeds=2"]
    for name in ("kill-plain-1-1000", "hang-plain-2-1001", "hang-plain-1-3"):
        (tmp_path / name).touch()

    def is_between_two_seeds():
        done = {(x.size, x.proposal, x.seed) for x, *_ in outcomes(rough).values()}
        return (2, 0, 1000) in done and not (tmp_path / "kill-plain-1-1000").exists()

    driver = start_sweep(*arguments)
    wait_until(is_between_two_seeds, driver)
    with pytest.raises(UserError, match="another sweep is running"):
        run_sweep(ToyTask(), out=rough)
    assert " of 34 runs have ended" in gamrl("status", rough)[1]
    driver.kill()
    ended(driver)

    (tmp_path / "hang-plain-2-1001").unlink()
    kept = {path: path.stat().st_mtime_ns for path in rough.glob("records/*.json")}
    # Ray is slow to start, so this one also has a GPU that PyTorch cannot see.
    unseen_gpu = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    driver = start_sweep(*arguments, **{} if torch.cuda.is_available() else unseen_gpu)
    wait_until(lambda: "plain-1-3" in starts(tmp_path), driver)
    os.killpg(driver.pid, signal.SIGINT)
    status, output = ended(driver)
    assert status == 130 and "Carry on with: gamrl sweep toy" in output, output
    assert "Traceback" not in output
    assert output.count("so its trials run on the CPU") == int(not torch.cuda.is_available())
    (tmp_path / "hang-plain-1-3").unlink()
    sweep_here(ToyTask(), rough)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    sweep_here(ToyTask(), calm, num_samples=12, tuning_seeds=2)
    assert outcomes(rough) == outcomes(calm)


def test_trials_that_raise_or_hang_are_retried_and_recorded(tmp_path, gamrl):
    # A spoilt process fails in every run that it is given, as one does after a CUDA error.
    for name in ("raise-plain-1-0", "hang-plain-2-1", "spoil-plain-1-1000"):
        (tmp_path / name).touch()
    out = tmp_path / "sweep"
    arguments = ["--controls", tmp_path, "--out", out, "--num-samples=2", "--eval-seeds=2"]
    status, output = ended(start_sweep(*arguments, "--trial-timeout=2", "--retries=1"))
    assert status == 1 and "2 run(s) failed" in output, output
    records = SweepFolder(out).ranking(print).runs()
    raised, hung = [record for record in records if record.status == "failed"]
    assert "in _obey" in raised.error and raised.reason == "RuntimeError: as ordered"
    assert "in _obey" in hung.error and "past --trial-timeout 2" in hung.reason
    assert len(records) == 6 and len(starts(tmp_path)) == 6 + 3
    assert "as ordered" in gamrl("status", out)[1]
    assert "partial" in (out / "tables/ratios.md").read_text()

    sweep_here(ToyTask(), out, retry_failed=True)
    assert [status for _, status, *_ in outcomes(out).values()] == ["ok"] * 6


def test_a_full_disk_gives_a_clear_error_and_damages_nothing(tmp_path):
    namespace = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(["env", *namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    disk, saved = tmp_path / "disk", tmp_path / "saved"
    disk.mkdir()
    script = (
        'mount -t tmpfs -o size=200k none "$0" && "$@"; s=$?; cp -r "$0" "$0/../saved"; exit $s'
    )
    program = "from tests.support.toy import *; sweep_here(ToyTask(), sys.argv[1], num_samples=30)"
    command = [*namespace, "sh", "-c", script, disk, sys.executable, "-c", program, disk]
    error = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr.splitlines()[
        -1
    ]
    assert "UserError: cannot write" in error and "No space left on device" in error
    said, kept = [], len(outcomes(saved))
    ran = sweep_here(ToyTask(), saved, say=said.append)
    assert kept and kept + len(ran) == 40 and not said
