"""The real wandb client, against a stand-in server."""

import json
import os
import platform
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from gamrl_ray import DataTask, MotifTask, UserError, run_sweep, train
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.layout import Panel, Quantity
from gamrl_ray.results.ownership import replace_files
from gamrl_ray.tracking import content, tracker
from tests.support.toy import ToyTask, ended, outcomes, start_sweep, sweep_here, wait_until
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


@pytest.fixture
def folder(tmp_path):
    """A finished sweep that W&B has not heard of."""
    folder = SweepFolder(tmp_path / "sweep")
    sweep_here(ToyTask(), folder.path, num_samples=2, eval_seeds=1)
    replace_files(folder.tables, "report", {"report.html": b"<p>Tables</p>"})
    return folder


def records_on(server):
    summaries = [json.loads(run["summaryMetrics"]) for run in server.runs.values()]
    return sorted(content.unpack(x["record"])["run_id"] for x in summaries if "record" in x)


def records_in(folder):
    return sorted(record.run_id for record in folder.records(print))


def command(*arguments):
    """In a process of its own, because wandb keeps the first server that it hears of."""
    words = [sys.executable, "-m", "gamrl_ray", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, input="", timeout=180)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_online_curves_come_while_a_trial_runs_and_wandb_alone_gives_the_tables(server, tmp_path):
    out, hang = tmp_path / "sweep", tmp_path / "hang-plain-1-1000"
    hang.touch()
    flags = "--num-samples=2", "--eval-seeds=1", "--wandb", PATH
    driver = start_sweep("--controls", tmp_path, "--out", out, *flags)

    def has_live_curve():
        runs = list(server.runs.values())
        return any(run["displayName"].startswith("1/plain") and run["history"] for run in runs)

    wait_until(has_live_curve, driver)
    hang.unlink()
    status, output = ended(driver)
    assert status == 0 and output.count("W&B") == 1, output
    assert f"to the W&B project {PATH} at 127.0.0.1" in output
    name = SweepFolder(out).read_plan().name
    trials = [run for run in server.runs.values() if run["jobType"] != "tables"]
    assert [[x["step"] for x in run["history"]] for run in trials] == [list(range(10))] * 4
    assert {run["groupName"] for run in trials} == {f"{name}/1/plain", f"{name}/2/plain"}
    assert any(path.endswith("tables/ratios.csv") for path in server.files)

    sweep_here(ToyTask("another"), tmp_path / "offline", sizes=[1], num_samples=1, eval_seeds=1)
    assert command("upload", tmp_path / "offline", PATH).returncode == 0
    assert len(server.runs) == 4 + 1 + 2
    fetched = command("tables", "--wandb", PATH, "--sweep", name, "--out", tmp_path / "fetched")
    assert fetched.returncode == 0, fetched.stderr
    assert files(tmp_path / "fetched") == files(out / "tables")

    stored = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    sent = [json.dumps(server.runs).encode(), *server.files.values(), output.encode()]
    assert not any(KEY.encode() in each for each in stored + sent)


def test_a_stalled_wandb_holds_nothing_up_and_gets_the_runs_later(
    server, tmp_path, without_ray, monkeypatch, capsys
):
    server.answering.clear()
    out = tmp_path / "sweep"
    with monkeypatch.context() as patch:
        patch.setattr(tracker, "STALL_SECONDS", 2)
        run_sweep(ToyTask(), out=out, sizes=[1], num_samples=1, eval_seeds=1, wandb=PATH)
    assert capsys.readouterr().err.count("W&B is not taking runs") == 1
    assert len(outcomes(out)) == 2 and not server.runs
    server.answering.set()
    assert command("upload", out, PATH).returncode == 0
    assert sum("record" in run["summaryMetrics"] for run in server.runs.values()) == 2


def test_refused_runs_are_reported_and_sent_again(server, folder, gamrl):
    server.forbidden = ["file_stream"]
    status, _, messages = gamrl("upload", folder.path, PATH)
    assert status == 1 and "HTTP 403" in messages and messages.count("\n") == 2, messages

    server.forbidden = []
    assert gamrl("upload", folder.path, PATH)[0] == 0
    assert records_on(server) == records_in(folder)
    assert sorted(len(run["history"]) for run in server.runs.values()) == [1, 10, 10, 10, 10]


def test_a_file_that_is_taken_and_lost_is_noticed(server, folder, gamrl):
    class Forgetful(dict):
        def __setitem__(self, path, body):
            pass

    server.files = Forgetful()
    status, _, messages = gamrl("upload", folder.path, PATH)
    assert status == 1 and "lacks all or part of 1 of them" in messages, messages


def test_deleted_runs_come_back_and_count_once_whatever_the_mode(
    server, folder, gamrl, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with closing(tracker.Tracker(folder, "auto", PATH)) as sweep:
        sweep.start()
        assert sweep.finish()
        server.delete(next(iter(server.runs)))
        assert sweep.finish()
    assert records_on(server) == records_in(folder)

    for name in [name for name, run in server.runs.items() if run["jobType"] != "search"]:
        server.delete(name)
    untouched = json.dumps(server.runs)[1:-1]
    assert gamrl("upload", folder.path, PATH)[0] == 0
    assert records_on(server) == records_in(folder) and len(server.runs) == 4 + 1
    assert untouched in json.dumps(server.runs)


def test_a_resumed_run_has_each_step_once_and_safe_names(server, folder, gamrl):
    record, name = next(folder.records(print)), "moment_policy:regex:a*"
    record.curve = [{"step": 5 * n, name: n / 2} for n in range(25)]
    record.metrics[name] = 0.25
    record.write(folder.record_path(record.run_id))
    plan = folder.read_plan()
    interrupted = {"name": f"{plan.name}-{record.run_id}"}
    config = json.dumps({"sweep": {"value": plan.name}})
    run = server.graphql("UpsertBucket", interrupted | {"config": config, "jobType": "search"})
    run = run["upsertBucket"]["bucket"]
    rows = [json.dumps(x | {"_step": n}) for n, x in enumerate(record.curve[:14])]
    server.stream(run["name"], {"files": {"wandb-history.jsonl": {"offset": 0, "content": rows}}})

    assert gamrl("upload", folder.path, PATH)[0] == 0
    assert [row["step"] for row in run["history"]] == list(range(0, 125, 5))
    for stored, value in ((run["history"][-1], 12), (json.loads(run["summaryMetrics"]), 0.25)):
        assert stored[name] == stored[content.safe_name(name)] == value


def test_safe_names_are_plain_distinct_and_fixed():
    features = ["ends:a", "ends_a", "regex:a+", "regex:a*", "ends:é", "ends:è", "ends:", "ends:٧"]
    names = [*features, *(f"moment_policy:{x}" for x in features), "7", "é", "è", "_:"]
    safe = list(map(content.safe_name, names))
    assert len(set(safe)) == len(names)
    assert all(re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) for name in safe)
    assert content.safe_name("ce_policy") == "ce_policy"
    assert content.safe_name("moment_policy:ends:7") == "moment_policy_ends_7_4053c771"


def test_the_workspace_uses_safe_names_whatever_the_mode(server, folder, monkeypatch):
    plan, odd = folder.read_plan(), Quantity("odd", "loss:a")
    panels = [Panel.of_moments(0, "ends:7")]
    layout = replace(plan.layout, objective=odd, curves=[odd], panels=panels)
    folder.write_plan(replace(plan, layout=layout))
    monkeypatch.setenv("WANDB_MODE", "offline")
    result = command("dashboard", PATH, "--folder", folder.path)
    assert result.returncode == 0, result.stderr
    view = json.dumps(server.views)
    for name in (odd.metric, panels[0].metric):
        assert content.safe_name(name) in view and name not in view


def test_errors_are_wandbs_own_in_one_line_without_the_key(server, folder, gamrl, tmp_path):
    status, _, messages = gamrl("upload", folder.path, "team/my:proj")
    assert status == 2 and "Invalid project name 'my:proj'" in messages, messages

    netrc = f"machine 127.0.0.1:{server.server_port} login user password {KEY}"
    (tmp_path / ".netrc").write_text(netrc)
    del os.environ["WANDB_API_KEY"]
    server.forbidden = ["graphql"]
    for text in (gamrl("upload", folder.path, PATH)[2], command("tables", "--wandb", PATH).stderr):
        assert (
            "no seat is left for the key ***" in text.splitlines()[-1] and "Traceback" not in text
        )


def test_after_wandb_disabled_a_sweep_writes_nothing(server, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "wandb", "disabled"], check=True, capture_output=True)
    before = set(tmp_path.rglob("*"))
    with closing(tracker.Tracker(folder, "auto", None)) as sweep:
        sweep.start()
        sweep.finish()
    assert set(tmp_path.rglob("*")) == before and not server.runs
    assert "W&B" not in capsys.readouterr().err


def test_a_server_that_is_down_is_reported(monkeypatch, tmp_path, gamrl):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(tracker, "STALL_SECONDS", 2)
    sweep_here(ToyTask(), tmp_path, num_samples=2, eval_seeds=1)
    status, _, messages = gamrl("upload", tmp_path, PATH)
    assert status == 1 and messages.count("Send them later") == 1


def test_without_a_login_there_is_a_message_and_no_prompt(server, tmp_path, gamrl):
    del os.environ["WANDB_API_KEY"]
    status, _, said = gamrl("sweep", "mdp", "--wandb", PATH, "--out", tmp_path / "sweep")
    assert status == 2 and "wandb login" in said


def test_a_retried_trial_counts_once(tmp_path):
    sweep_here(ToyTask(), tmp_path, num_samples=2)
    ranking = SweepFolder(tmp_path).ranking(print)
    copies = [y for x in ranking.runs() for y in (x, replace(x, status="failed"), x)][:-1]
    runs = [(content.sweep_config(ranking.plan), content.summary(each)) for each in copies]
    assert content.ranking_from([*runs, ({}, {})], PATH, None).runs() == ranking.runs()
    with pytest.raises(UserError, match="choose one of the sweeps"):
        content.ranking_from([*runs, (runs[0][0] | {"sweep": "another"}, {})], PATH, None)
    with pytest.raises(UserError, match="no runs of a sweep"):
        content.ranking_from([({}, {})], PATH, None)


def test_the_dashboard_names_only_what_is_logged(server, tmp_path):
    result = command("dashboard", PATH)
    assert result.returncode == 0, result.stderr
    task = MotifTask("smoke")
    sweep_here(task, tmp_path / "sweep", num_samples=1, stop_after=0, **ONE_CELL)
    record, plan = train(task).record, SweepFolder(tmp_path / "sweep").read_plan()
    config = content.description(plan, record.run_id, record.setting)["config"]
    logged = {
        *content.logged(record.curve[-1]),
        *(f"summary:{name}" for name in content.summary(record)),
    }
    logged |= {f"config:{name}.value" for name in config} | {f"config:{name}" for name in config}
    logged |= {f"summary_metrics.{name}" for name in content.summary(record)}

    named = set()
    for section in server.views[0]["section"]["panelBankConfig"]["sections"]:
        for panel in (each["config"] for each in section["panels"]):
            named |= {*panel.get("metrics", []), *(x["accessor"] for x in panel.get("columns", []))}
            named |= {panel[key] for key in ("xAxis", "yAxis") if key in panel}
    assert {"ess", "swaps", "summary:ce_policy", "summary:freq_policy"} <= named <= logged


ONE_CELL = {"sizes": [50], "algorithms": ["dpg_off"]}


def test_no_row_host_or_path_is_uploaded_and_a_429_is_waited_out(server, tmp_path, gamrl):
    rows = ["qzqzqz", "zqqzzq", "qqqzzz"]
    (path := tmp_path / "patients.txt").write_text("\n".join(rows * 30))
    task, out = DataTask(path, feature="ends:z", hidden=8, max_updates=1, max_calls=2000), tmp_path
    sweep_here(task, out / "sweep", algorithms=["dpg_off"], num_samples=1, eval_seeds=1)
    assert gamrl("tables", out / "sweep")[0] == 0
    assert any(row in (out / "sweep/tables/report.html").read_text() for row in rows)
    server.first_upload_status = 429
    status, _, said = gamrl("upload", out / "sweep", PATH)
    assert status == 0 and "Uploading" in said and server.first_upload_status is None, said

    packed = [json.loads(run["summaryMetrics"]).get("record") for run in server.runs.values()]
    packed += [json.loads(run["config"])["plan"]["value"] for run in server.runs.values()]
    sent = b" ".join(server.bodies) + json.dumps([content.unpack(x) for x in packed if x]).encode()
    for secret in (*rows, str(tmp_path), sys.prefix, f'"{platform.node()}"'):
        assert secret.encode() not in sent, secret
