"""A model's two files: what each holds, and that damage to either is noticed."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from gamrl_ray import DataTask, TableTask, UserError, load_run, train
from gamrl_ray.storage import Bundle

pytestmark = pytest.mark.xdist_group("model files")
NUMBERS = [str(n) for n in range(1000, 9999, 97)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    (path := tmp_path_factory.mktemp("numbers") / "numbers.txt").write_text("\n".join(NUMBERS))
    task = DataTask(path, require="ends:7", hidden=4, max_updates=1, max_calls=4000)
    for seed in (0, 1):
        train(task, path.parent / str(seed), seed=seed)
    return path.parent


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "0", tmp_path / "run")


def test_the_file_to_share_has_no_rows_and_still_samples_the_target(run, gamrl):
    groups = {name.split("/")[0] for name in Bundle.read(run / "model.safetensors").arrays}
    assert groups == {"prior", "policy", "policy_prior"}
    assert load_run(run).file_sequences() == NUMBERS
    (run / "private.safetensors").unlink()
    assert [text[-1] for text in load_run(run).sample(50)] == ["7"] * 50
    assert "--novel needs --against" in gamrl("sample", run, "--novel")[2]


def test_a_tables_rows_are_private(tmp_path, gamrl):
    (path := tmp_path / "rewards.csv").write_text("seq,y\nAC,1\nGGC,8\nCA,0\nCC,2\n")
    train(TableTask(path, "seq", "y", max_updates=1, network="lstm"), tmp_path / "run", size=4)
    arrays = Bundle.read(tmp_path / "run/model.safetensors").arrays
    assert {name.split("/")[0] for name in arrays} == {"prior", "policy"}
    assert set(load_run(tmp_path / "run").sample(200)) == {"AC", "GGC", "CC"}
    (tmp_path / "run/private.safetensors").unlink()
    assert "private file" in gamrl("sample", tmp_path / "run")[2]


@pytest.mark.parametrize("name", ["model.safetensors", "private.safetensors"])
def test_another_runs_file_is_refused(run, trained, name):
    shutil.copy(trained / "1" / name, run)
    with pytest.raises(UserError, match=r"is not the model|belongs to another run"):
        load_run(run)


def test_zeroed_weights_are_refused(run):
    path = run / "model.safetensors"
    weights = np.ascontiguousarray(Bundle.read(path).arrays["prior/output.weight"]).tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights)), 1))
    with pytest.raises(UserError, match="does not match its digest"):
        load_run(run)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_that_cannot_be_written_gets_one_line(run):
    command = ["sh", "-c", '"$0" -m gamrl_ray sample "$1" > /dev/full', sys.executable, run]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr == "error: cannot write the output: No space left on device\n"
