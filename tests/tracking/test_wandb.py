"""The real wandb client, against a stand-in server."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from gamrl_ray import MotifTask, UserError, train
from gamrl_ray.folder import SweepFolder
from gamrl_ray.tracking import content, tracker
from tests.support.toy import ToyTask, ended, outcomes, start_sweep, sweep_without_ray, wait_until
from tests.support.wandb_server import KEY, WandbServer

PATH = "team/project"


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    for name in ("HOME", "WANDB_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        yield server
        server.answering.set()
        server.shutdown()


def command(*arguments):
    """In a process of its own, because wandb keeps the first server that it hears of."""
    words = [sys.executable, "-m", "gamrl_ray", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, input="", timeout=180)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_online_curves_come_while_a_trial_runs_and_wandb_alone_gives_the_tables(server, tmp_path):
    out, hang = tmp_path / "sweep", tmp_path / "hang-plain-1-1000"
    hang.touch()
    driver = start_sweep("--controls", tmp_path, "--out", out, "--num-samples=2", "--wandb", PATH)

    def has_live_curve():
        runs = list(server.runs.values())
        return any(run["displayName"].startswith("1/plain") and run["history"] for run in runs)

    wait_until(has_live_curve, driver)
    hang.unlink()
    status, output = ended(driver)
    assert status == 0 and "W&B" not in output, output
    name = SweepFolder(out).read_plan().name
    trials = [run for run in server.runs.values() if run["jobType"] != "tables"]
    assert [[x["step"] for x in run["history"]] for run in trials] == [list(range(10))] * 12
    assert {run["groupName"] for run in trials} == {f"{name}/1/plain", f"{name}/2/plain"}
    assert any(path.endswith("tables/ratios.csv") for path in server.files)

    sweep_without_ray(ToyTask("another"), tmp_path / "offline", num_samples=2, eval_seeds=1)
    assert command("upload", tmp_path / "offline", PATH).returncode == 0
    assert len(server.runs) == 12 + 1 + 4
    assert "choose one of the sweeps" in command("tables", "--wandb", PATH).stderr
    fetched = command("tables", "--wandb", PATH, "--sweep", name, "--out", tmp_path / "fetched")
    assert fetched.returncode == 0, fetched.stderr
    assert files(tmp_path / "fetched") == files(out / "tables")

    stored = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    sent = [json.dumps(server.runs).encode(), *server.files.values(), output.encode()]
    assert not any(KEY.encode() in each for each in stored + sent)


def test_a_stalled_wandb_holds_nothing_up_and_gets_the_runs_later(server, tmp_path):
    server.answering.clear()
    out = tmp_path / "sweep"
    status, output = ended(start_sweep("--out", out, "--num-samples=2", "--wandb", PATH))
    assert status == 0 and output.count("W&B is not taking runs") == 1, output
    assert len(outcomes(out)) == 12 and not server.runs

    server.answering.set()
    assert command("upload", out, PATH).returncode == 0
    assert sum("record" in run["summaryMetrics"] for run in server.runs.values()) == 12


def test_a_server_that_is_down_is_reported(monkeypatch, tmp_path, gamrl):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(tracker, "STALL_SECONDS", 2)
    sweep_without_ray(ToyTask(), tmp_path, num_samples=2, eval_seeds=1)
    status, _, messages = gamrl("upload", tmp_path, PATH)
    assert status == 1 and messages.count("Send them later") == 1


def test_without_a_login_there_is_a_message_and_no_prompt(server, tmp_path):
    del os.environ["WANDB_API_KEY"]
    result = command("sweep", "mdp", "--wandb", PATH, "--out", tmp_path / "sweep")
    assert result.returncode == 2 and "wandb login" in result.stderr


def test_a_retried_trial_counts_once(tmp_path):
    sweep_without_ray(ToyTask(), tmp_path, num_samples=2)
    standing = SweepFolder(tmp_path).standing(print)
    copies = [y for x in standing.runs() for y in (x, replace(x, status="failed"), x)][:-1]
    runs = [(content.sweep_config(standing.plan), content.summary(each)) for each in copies]
    assert content.standing_from([*runs, ({}, {})], PATH, None).runs() == standing.runs()
    with pytest.raises(UserError, match="no runs of a sweep"):
        content.standing_from([({}, {})], PATH, None)


def test_the_dashboard_names_only_what_is_logged(server, tmp_path):
    result = command("dashboard", PATH)
    assert result.returncode == 0, result.stderr
    task = MotifTask("smoke")
    sweep_without_ray(task, tmp_path / "sweep", num_samples=1, stop_after=0, **ONE_CELL)
    record, plan = train(task).record, SweepFolder(tmp_path / "sweep").read_plan()
    config = content.description(plan, record.setting)["config"]
    logged = {*record.curve[-1], *(f"summary:{name}" for name in content.summary(record))}
    logged |= {f"config:{name}.value" for name in config} | {f"config:{name}" for name in config}
    logged |= {f"summary_metrics.{name}" for name in content.summary(record)}

    named = set()
    for section in server.views[0]["section"]["panelBankConfig"]["sections"]:
        for panel in (each["config"] for each in section["panels"]):
            named |= {*panel.get("metrics", []), *(x["accessor"] for x in panel.get("columns", []))}
            named |= {panel[key] for key in ("xAxis", "yAxis") if key in panel}
    assert {"ess", "swaps", "summary:ce_policy", "summary:freq_policy"} <= named <= logged


ONE_CELL = {"sizes": [50], "algorithms": ["dpg_off"]}
