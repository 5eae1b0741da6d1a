"""Code that a stored run names."""

import shutil
import subprocess
import sys

import pytest

from gamrl_ray import MotifTask, UserError, load_run, train
from gamrl_ray.storage import Bundle

pytestmark = pytest.mark.xdist_group("trust")
# The same as the feature d0, and it leaves a trace when it is imported.
CODE = """
import os, pathlib
pathlib.Path(__file__).with_suffix(".imported").touch()
def feature(text):
    return not text.startswith("1")
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(MotifTask("smoke", "1011", length=8), folder)
    return folder


@pytest.fixture
def naming(trained, tmp_path, monkeypatch):
    """Gives a copy of the run in the current folder, with this spec for one feature."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = shutil.copytree(trained, tmp_path / "download")
    for path in (tmp_path / "my_features.py", run / "shipped.py"):
        path.write_text(CODE)

    def edit(spec):
        bundle = Bundle.read(run / "model.safetensors")
        bundle.info["energy"]["features"]["d0"] = spec
        bundle.write(run / "model.safetensors")
        return run

    yield edit
    for module in ("my_features", "download", "download.shipped"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("builtins:print", "standard library"),
        ("test.support:print_warning", "standard library"),
        ("my_features:os.system", "standard library"),
        ("download.shipped:feature", "own folder: if you trust it, give --trust download.shipped"),
        ("torch:load", "a package that it needs"),
        ("mpmath:mpf", "a package that it needs"),
        ("gamrl_ray.console:say", "gamrl-ray"),
        ("not:download.shipped:feature", "does not take a function"),
    ],
)
def test_code_that_is_not_the_users_is_refused_unread(gamrl, naming, spec, message):
    run = naming(spec)
    status, output, messages = gamrl("sample", run, "--beta", 2)
    assert (status, output, messages.count("\n")) == (2, "", 1) and message in messages
    assert not (run / "shipped.imported").exists()
    assert gamrl("sample", run)[0] == 0, "plain sampling needs no code"
    with pytest.raises(UserError):
        load_run(run).quasi_rejection(1, 2)


@pytest.mark.parametrize(
    ("spec", "flags"),
    [("my_features:feature", []), ("download.shipped:feature", ["--trust", "download"])],
)
def test_the_users_own_or_trusted_code_runs_and_is_named(gamrl, naming, spec, flags):
    status, output, messages = gamrl("sample", naming(spec), "--beta", 2, *flags)
    assert status == 0 and len(output.splitlines()) == 10 and spec in messages


@pytest.mark.parametrize("flags", [[], ["--canonical", "builtins:str"]])
def test_standing_inside_a_run_imports_none_of_its_files(naming, flags):
    run = naming("shipped:feature")
    (run / "dill.py").write_text(CODE)  # PyTorch imports this, if it finds it
    command = [sys.executable, "-P", "-m", "gamrl_ray", "sample", ".", "--beta=2", *flags]
    result = subprocess.run(command, cwd=run, capture_output=True, text=True)
    assert result.returncode == 2 and "--trust shipped" in result.stderr
    assert not list(run.glob("*.imported"))
