"""A stored file runs only code that this user has named."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gamrl_ray import MotifTask, UserError, load_run, run_sweep, train
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.records import Record
from gamrl_ray.runs.folder import RunFolder
from tests.support.toy import sweep_here

pytestmark = pytest.mark.xdist_group("trust")
TASK = MotifTask("smoke", "1011", length=8)

# The same as the feature d0 and the usual network, and it leaves a trace when it is imported.
CODE = """
import os, pathlib
from gamrl_ray.models.networks.lstm import Lstm
pathlib.Path(__file__).with_suffix(".imported").touch()

def feature(text):
    return not text.startswith("1")

class Net(Lstm):
    pass
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    train(TASK, folder / "run")
    settings = {"sizes": [50], "algorithms": ["dpg_off"], "num_samples": 1, "eval_seeds": 1}
    sweep_here(TASK, folder / "sweep", **settings)
    return folder


@pytest.fixture
def download(stored, tmp_path, monkeypatch):
    """A stranger's run and sweep under the current folder, with a module of the stranger's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = shutil.copytree(stored, tmp_path / "download")
    for path in (tmp_path / "my_features.py", folder / "evil.py", folder / "run/evil.py"):
        path.write_text(CODE)
    yield folder
    for module in ("my_features", "download", "download.evil"):
        sys.modules.pop(module, None)


def naming(download, spec):
    """The run, with this spec for one feature."""
    folder = RunFolder(download / "run")
    record = Record.read(folder.result_path)
    bundle = folder.model.read(record)
    bundle.info["energy"]["features"]["d0"] = spec
    folder.write(TASK, record, bundle)
    return folder.path


def was_imported(folder):
    return bool(list(folder.rglob("*.imported")))


@pytest.mark.parametrize(
    "spec",
    [
        "builtins:print",
        "my_features:os.system",
        "my_features:feature",
        "download.evil:feature",
        "torch:load",
        "gamrl_ray.console:say",
    ],
)
def test_code_that_was_never_named_is_refused_unread(gamrl, download, spec):
    run, advice = naming(download, spec), f"give --trust {spec.partition(':')[0]}"
    status, output, said = gamrl("sample", run, "--model=target")
    assert (status, output, said.count("\n")) == (2, "", 1) and advice in said
    status, _, said = gamrl("sample", run)
    assert status == 0 and "samples of the policy" in said and advice in said
    with pytest.raises(UserError, match=advice):
        load_run(run).quasi_rejection(1, 2)
    assert not was_imported(download.parent)


def test_a_function_cannot_hide_behind_not(gamrl, download):
    said = gamrl("sample", naming(download, "not:download.evil:feature"), "--model=target")[2]
    assert "does not take a function" in said and not was_imported(download)


@pytest.mark.parametrize(
    "flags", [["--trust", "my_features"], ["--canonical", "my_features:feature"]]
)
def test_code_that_was_named_once_is_remembered_but_no_other(gamrl, download, flags):
    run = naming(download, "my_features:feature")
    assert gamrl("sample", run, "--model=target", *flags)[0] == 0
    status, _, said = gamrl("sample", run, "--model=target")
    assert status == 0 and "Using the code my_features:feature" in said
    assert gamrl("sample", naming(download, "my_features:os.system"), "--model=target")[0] == 2


def test_a_stored_search_space_needs_trust(download):
    folder = SweepFolder(download / "sweep")
    plan = json.loads(folder.plan_path.read_text()) | {"fix": ["network=download.evil:Net"]}
    folder.plan_path.write_text(json.dumps(plan))
    with pytest.raises(UserError, match=r"give --trust download\.evil"):
        run_sweep(TASK, out=folder.path)
    assert not was_imported(download)


def test_a_records_settings_need_trust(download, gamrl):
    folder = SweepFolder(download / "sweep")
    plan = json.loads(folder.plan_path.read_text())
    plan["spaces"]["dpg_off"]["defaults"]["network"] = "download.evil:Net"
    folder.plan_path.write_text(json.dumps(plan))
    for record in list(folder.records(print)):
        record.setting.params["network"] = "download.evil:Net"
        record.write(folder.record_path(record.run_id))
    status, _, said = gamrl("train", "--from", folder.path, "--out", "again")
    assert status == 2 and "give --trust download.evil" in said and not was_imported(download)
    assert gamrl("train", "--from", folder.path, "--out", "again", "--trust", "download")[0] == 0


def test_standing_inside_a_run_imports_none_of_its_files(download):
    run = naming(download, "evil:feature")
    (run / "dill.py").write_text(CODE)  # PyTorch imports this, if it finds it
    flags = "--beta=2", "--canonical=builtins:str"
    command = [sys.executable, "-P", "-m", "gamrl_ray", "sample", ".", *flags]
    result = subprocess.run(command, cwd=run, capture_output=True, text=True)
    assert result.returncode == 2 and "--trust evil" in result.stderr and not was_imported(run)


def test_nor_do_the_workers_of_a_sweep_that_is_carried_on_from_inside(download):
    (download / "sweep/dill.py").write_text(CODE)
    command = [Path(sys.executable).with_name("gamrl"), "sweep", "--config=config.yaml"]
    result = subprocess.run([*command, "--out=.", "--eval-seeds=2"], cwd=download / "sweep")
    assert result.returncode == 0 and not was_imported(download)
