"""A sweep's config file."""

import os

import pytest
import yaml

from gamrl_ray import DataTask
from tests.support.toy import sweep_here


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("task: motif\nsamples: 3", "unknown key 'samples'; there are task,"),
        ("task: motif\nlength: long", "length: 'long' is not a whole number"),
        ("task: motif\nlength: 5\nlength: 6", "length is given twice"),
        ("task: motif\nmotif: 0101\nlength: 3", "--motif 0101 has 4 bits"),
        ("task: motif\nsearch: {lr: [1, x]}", "--search lr=1,x"),
        ("task: data", "needs FILE"),
        ("num-samples: 3", "names no task"),
        ("- motif", "not a YAML mapping"),
        ("task: [motif", "expected ',' or ']'"),
        ("task: data\nfile: x\nfeature: os:system\ntrust: os", "--trust os"),
    ],
)
def test_a_bad_config_gets_one_line(gamrl, tmp_path, config, message):
    (tmp_path / "sweep.yaml").write_text(config)
    status, _, messages = gamrl(
        "sweep", "--config", tmp_path / "sweep.yaml", "--out", tmp_path / "x"
    )
    assert (status, messages.count("\n")) == (2, 1) and message in messages


def test_a_config_names_files_so_that_it_works_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.txt").write_text("\n".join(map(str, range(100))))
    sweep_here(DataTask("x.txt", moment="ends:7=0.5"), "out", stop_after=0)
    config = yaml.safe_load((tmp_path / "out/config.yaml").read_text())
    assert (config["file"], config["moment"]) == (os.fspath(tmp_path / "x.txt"), ["ends:7=0.5"])
