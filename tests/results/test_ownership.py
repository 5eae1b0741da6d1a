"""No command overwrites, deletes or copies a file that it did not write."""

import json
import shutil

import pytest

from gamrl_ray import MdpTask, UserError, run_sweep, train
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.mirror import Mirror
from gamrl_ray.results.ownership import locked
from tests.support.toy import ToyTask, sweep_here


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file() and x.name != ".lock"}


def write(path, text="the user's own"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    sweep_here(ToyTask(), out := tmp_path_factory.mktemp("toy"), sizes=[1], num_samples=2)
    return out


@pytest.fixture
def sweep(finished, tmp_path):
    return SweepFolder(shutil.copytree(finished, tmp_path / "sweep"))


@pytest.mark.parametrize("place", ["out", "mirror"])
@pytest.mark.parametrize(
    "name", ["checkpoints/epoch3.pt", "config.yaml", "tables/paper.tex", "models/bert/config.json"]
)
def test_a_new_sweep_refuses_a_folder_with_foreign_files_of_its_names(tmp_path, place, name):
    before = {write(tmp_path / place / name): b"the user's own"}
    with pytest.raises(UserError, match=f"choose another --{place}"):
        run_sweep(ToyTask(), out=tmp_path / "out", mirror=str(tmp_path / "mirror"))
    assert contents(tmp_path) == before


def test_files_that_were_put_into_a_sweep_are_neither_deleted_nor_mirrored(sweep, tmp_path):
    names = "checkpoints/epoch3.pt", "models/bert.safetensors", "tables/x.pkl", "tables/paper.tex"
    own = [write(sweep.path / name) for name in names]
    assert list(Mirror(str(tmp_path / "mirror")).push(sweep))
    own.append(write(tmp_path / "mirror/checkpoints/epoch4.pt"))
    run_sweep(ToyTask(), out=sweep.path, mirror=str(tmp_path / "mirror"))
    assert all(path.read_text() == "the user's own" for path in own)
    assert (tmp_path / "mirror/tables/ratios.csv").exists()
    assert not any((tmp_path / "mirror" / name).exists() for name in names)


def test_tables_do_not_replace_a_file_of_the_same_name(sweep, tmp_path, gamrl):
    path = write(tmp_path / "paper/ratios.tex")
    status, _, said = gamrl("tables", sweep.path, "--out", path.parent)
    assert status == 2 and "ratios.tex" in said
    assert contents(path.parent) == {path: b"the user's own"}


def test_a_name_from_a_stored_file_never_becomes_a_path(sweep, tmp_path, gamrl):
    plan = json.loads(sweep.plan_path.read_text())
    plan["layout"]["panels"][0]["name"] = "../../victim/paper"
    sweep.plan_path.write_text(json.dumps(plan))
    victim = write(tmp_path / "victim/paper.tex")
    assert gamrl("tables", sweep.path)[0] == 0
    assert contents(victim.parent) == {victim: b"the user's own"}


@pytest.mark.parametrize("name", ["model.safetensors", "result.json", "pytorch_model.bin"])
def test_training_leaves_a_pretrained_models_folder_alone(tmp_path, name):
    path = write(tmp_path / name, '{"accuracy": 1}')
    with pytest.raises(UserError, match="gamrl did not write"):
        train(MdpTask(), tmp_path, size=5)
    assert contents(tmp_path) == {path: b'{"accuracy": 1}'}


def test_a_second_training_into_one_folder_is_refused(tmp_path, gamrl):
    with locked(tmp_path, "training"):
        status, _, said = gamrl("train", "mdp", "--size=5", "--out", tmp_path)
    assert status == 2 and "another training is running" in said and not contents(tmp_path)
