"""optuna.db, with the real Optuna and its dashboard."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from urllib.request import urlopen

import optuna
import pytest

from gamrl_ray.results.cells import Cell
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.sweep.studies import importances
from tests.support.toy import ROOT, ToyTask, sweep_here, wait_until

STATES = {"ok": "COMPLETE", "pruned": "PRUNED", "diverged": "FAIL", "failed": "FAIL"}


def study(folder, name="1/plain"):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{folder}/optuna.db")


@pytest.fixture
def far_from_greenwich():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_it_mirrors_the_records_and_follows_a_changed_space(tmp_path, gamrl, far_from_greenwich):
    def check():
        assert gamrl("tables", tmp_path)[0] == 0
        ranking = SweepFolder(tmp_path).ranking(print)
        runs, trials = (
            ranking.search_runs(Cell({"size": 1, "algorithm": "plain"})),
            study(tmp_path).trials,
        )
        for run, trial in zip(runs, trials, strict=True):
            assert (trial.number, trial.state.name) == (run.setting.proposal, STATES[run.status])
            assert trial.params == {"lr": run.setting.params["lr"]}
            assert list(trial.intermediate_values.values()) == [
                x["loss"] for x in run.curve if x["loss"]
            ]
        assert abs(trials[-1].datetime_start - datetime.now()) < timedelta(minutes=30)
        assert (
            study(tmp_path).best_trial.number
            == ranking.winner(Cell({"size": 1, "algorithm": "plain"})).trial
        )
        return {trial.state.name for trial in trials}

    settings = {"sizes": [1], "num_samples": 20, "sampler": "qmc"}
    sweep_here(ToyTask(), tmp_path, fails=lambda x: x.proposal == 2, **settings)
    assert check() == {"COMPLETE", "PRUNED", "FAIL"}
    sweep_here(ToyTask(), tmp_path, search=["lr=0.004..0.01"], retry_failed=True)
    assert "FAIL" not in check()
    (tmp_path / "optuna.db").write_text("damaged" * 100)
    check()


def test_the_dashboard_serves_a_released_sweep(tmp_path, gamrl):
    folder = shutil.copytree(ROOT / "tests/release/format_1/sweep", tmp_path / "sweep")
    gamrl("tables", folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("optuna-dashboard"), f"sqlite:///{folder}/optuna.db"]

    def get(path):
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/api/{path}") as answer:
            return json.load(answer)

    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}", "--quiet"]) as server:
        try:
            wait_until(lambda: get("studies"), server)
            studies = {x["study_name"]: x["study_id"] for x in get("studies")["study_summaries"]}
            trials = get(f"studies/{studies['50/dpg_off']}")["trials"]
        finally:
            server.kill()
    assert set(studies) == {"50/distill", "50/dpg_off"}
    assert [x["state"] for x in trials] == ["Complete"] * 2 and trials[0]["intermediate_values"]


def test_the_setting_that_matters_is_the_important_one(tmp_path):
    search = ["lr=1e-4..3e-2", "name=a,b,c"]
    sweep_here(ToyTask(), tmp_path, sizes=[1], num_samples=40, search=search, sampler="qmc")
    assert (
        importances(SweepFolder(tmp_path).ranking(print))[Cell({"size": 1, "algorithm": "plain"})][
            "lr"
        ]
        > 0.8
    )
