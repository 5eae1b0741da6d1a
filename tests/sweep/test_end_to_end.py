"""The scripts that users run, on a real Ray."""

import csv
import ipaddress
import json
import os
import runpy
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import ray  # noqa: F401  It puts its own copy of psutil on the path.

from gamrl_ray import MotifTask, load_run, train
from gamrl_ray.results.folder import SweepFolder
from tests.support.toy import ROOT

pytestmark = pytest.mark.xdist_group("end to end")


def python(folder, script, *arguments):
    environment = {k: v for k, v in os.environ.items() if k != "WANDB_MODE"}
    # Too long for a socket's path.
    (temporary := folder / ("t" * 100)).mkdir(exist_ok=True)
    environment["TMPDIR"] = str(temporary)
    return subprocess.Popen(
        [sys.executable, ROOT / script, *arguments],
        cwd=folder,
        env=environment | {"HOME": str(folder), "NETRC": str(folder / "none")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def addresses_in_use(driver):
    import psutil

    found = set()
    with suppress(psutil.Error):
        for process in [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(True)]:
            for each in process.net_connections():
                found |= {end.ip.removeprefix("::ffff:") for end in (each.laddr, each.raddr) if end}
    return found


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    home, addresses = tmp_path_factory.mktemp("home"), set()
    arguments = "--preset smoke --motif 101101 --length 12 --num-samples 8 --eval-seeds 2"
    driver = python(home, "sweeps/motif_sweep.py", *arguments.split())
    while driver.poll() is None:
        addresses |= addresses_in_use(driver)
        with suppress(subprocess.TimeoutExpired):
            driver.wait(3)
    output, messages = driver.communicate()
    assert driver.returncode == 0, messages
    return home / "results/motif", output, messages, addresses


def test_the_terminal_shows_progress_and_not_rays_log(swept):
    _, output, messages, _ = swept
    assert not output and "16/16 runs" in messages and "Best so far" in messages
    assert not any(word in messages for word in ("INFO", "WARNING", "Traceback", "token"))


def test_local_ray_stays_on_loopback(swept):
    assert swept[3] and all(ipaddress.ip_address(each).is_loopback for each in swept[3])


def test_the_tables_script_prints_ratios_that_follow_from_the_runs(swept):
    folder = swept[0]
    assert "CE dpg / distill" in python(folder.parents[1], "analysis/tables.py").communicate()[0]
    runs, ratios = (
        list(csv.DictReader((folder / "tables" / name).read_text().splitlines()))
        for name in ("runs.csv", "ratios.csv")
    )
    assert len(runs) == 16 and [row["size"] for row in ratios] == ["50", "100"]
    wanted = ("eval", "100", "dpg_off")
    chosen = [x for x in runs if (x["phase"], x["size"], x["algorithm"]) == wanted]
    first, second = (float(x["ce_policy"]) / float(x["ce_prior"]) for x in chosen)
    assert float(ratios[1]["ce_dpg_over_prior"]) == pytest.approx((first + second) / 2)
    upper = (first + second) / 2 + 12.7062047 * abs(first - second) / 2
    assert float(ratios[1]["ce_dpg_over_prior_hi"]) == pytest.approx(upper)


def test_a_winner_is_what_train_gives_for_its_setting(swept):
    winner = load_run(swept[0], size=50, algorithm="dpg_off")
    task = MotifTask("smoke", "101101", length=12)
    alone = train(task, size=50, algorithm="dpg_off", **winner.record.setting.params)
    assert alone.record.run_id == winner.record.run_id
    assert alone.metrics | {"train_seconds": 0} == winner.metrics | {"train_seconds": 0}
    assert alone.sample(20) == winner.sample(20)


def test_each_trial_has_an_offline_wandb_run(swept):
    record = SweepFolder(swept[0]).ranking(print).runs()[-1]
    assert len(list(swept[0].glob("wandb/offline-run-*"))) == 16 + 1
    (run,) = swept[0].glob(f"wandb/offline-run-*{record.run_id}")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--summary", "--json", run]
    logged = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert logged["summary"]["ce_policy"] == record.metrics["ce_policy"]


def test_the_custom_energy_script_finds_the_isings_z(tmp_path, monkeypatch, without_ray):
    script, budget = (ROOT / "sweeps/custom_energy_sweep.py").read_text(), "num_samples=4,"
    assert budget in script
    shorter = script.replace(budget, "num_samples=2, fix={'max_updates': 400},")
    (tmp_path / "ising.py").write_text(shorter.replace("eval_seeds=2", "eval_seeds=1"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["ising.py"])
    runpy.run_path("ising.py", run_name="__main__")
    transfer = np.exp([[0.6 + 0.1, -0.6], [-0.6, 0.6 - 0.1]])
    log_z = np.log(np.trace(np.linalg.matrix_power(transfer, 16)))
    metrics = load_run(tmp_path / "results/ising").metrics
    # In so few updates some seeds do not learn that the ring closes, which is worth 0.14 nats.
    assert metrics["log_z"] == pytest.approx(log_z, abs=0.02) and metrics["kl"] < 0.16
