import json
import math
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from gamrl_ray import MdpTask, MotifTask, UserError, load_run, run_sweep, train
from gamrl_ray.cli.main import COMMANDS
from gamrl_ray.tasks import TASKS
from tests.support.toy import ROOT, ToyTask, sweep_here

pytestmark = pytest.mark.xdist_group("commands")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(MotifTask("smoke", "1011", length=8), folder)
    return folder


@pytest.mark.parametrize(
    "words",
    [[name] for name in COMMANDS] + [[name, task] for name in ("sweep", "train") for task in TASKS],
    ids=" ".join,
)
def test_every_command_has_help(gamrl, capsys, words):
    with pytest.raises(SystemExit, match="0"):
        gamrl(*words, "--help")
    assert capsys.readouterr().out.startswith(f"usage: gamrl {' '.join(words)}")


def test_the_entry_point_imports_nothing_heavy():
    script = "import sys, gamrl_ray.cli.main; print({'torch', 'ray', 'wandb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"set()"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--motif 10201", "--motif '10201' is not binary"),
        ("--motif 10101 --length 4", "longer than --length 4"),
        ("--sizes 0", "--sizes must be"),
        ("--sizes 99999999999", "past the limit"),
        ("--algorithms dpg", "unknown algorithm 'dpg'"),
        ("--num-samples 9", "below the number of cells, 10"),
        ("--p-zero nan", "--p-zero must be"),
        ("--energy exact --algorithms distill_cyclic", "needs a GAM"),
        ("--gpus-per-trial 2", "--gpus-per-trial must be"),
        ("--wandb project", "ENTITY/PROJECT"),
        ("--address 127.0.0.1:9", "no Ray cluster answers"),
        ("--num 3", "unrecognized arguments"),
    ],
)
def test_a_bad_argument_gets_one_line_before_anything_starts(gamrl, tmp_path, arguments, message):
    status, output, messages = gamrl("sweep", "motif", *arguments.split(), "--out", tmp_path / "x")
    assert (status, output, messages.count("\n")) == (2, "", 1) and message in messages
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("model", ["policy", "prior"])
def test_samples_can_be_scored(gamrl, trained, tmp_path, model):
    _, samples, _ = gamrl("sample", trained, "-n", 50, "--model", model)
    (tmp_path / "samples.txt").write_text(samples)
    _, scores, _ = gamrl("score", trained, tmp_path / "samples.txt", "--model", model)
    expected = load_run(trained).score(samples.splitlines(), model)
    assert [float(x) for x in scores.split()] == pytest.approx(expected, abs=1e-5)
    assert len(expected) == 50 and all(-math.inf < x < 0 for x in expected)


def test_an_unknown_token_is_named_and_nothing_is_printed(gamrl, trained, tmp_path):
    (tmp_path / "x.txt").write_text("0101\n012\n")
    assert gamrl("score", trained, tmp_path / "x.txt") == (
        *(2, ""),
        "error: sequence 2: the token '2' is not in the vocabulary\n",
    )


def test_quasi_rejection_reports_its_cost(gamrl, trained):
    _, samples, messages = gamrl("sample", trained, "-n", 100, "--beta", 3)
    assert sum("1011" in line for line in samples.splitlines()) >= 99
    assert "acceptance rate 0.3" in messages


def test_a_run_is_not_overwritten_by_another(gamrl, trained):
    before = json.loads((trained / "result.json").read_text())
    assert "holds a run with other settings" in gamrl("train", "mdp", "--out", trained)[2]
    assert json.loads((trained / "result.json").read_text()) == before


@pytest.mark.parametrize("content", ['{"format": 1}', '{"format": 1, "setting": 3}', "[]"])
def test_a_result_without_its_keys_gets_one_line(gamrl, tmp_path, content):
    (tmp_path / "result.json").write_text(content)
    status, _, messages = gamrl("sample", tmp_path)
    assert status == 2 and "result.json" in messages and messages.count("\n") == 1


def test_an_unknown_keyword_is_named_with_the_known_ones():
    with pytest.raises(UserError, match=r"'samples'.*num_samples"):
        run_sweep(MotifTask(), samples=3)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    trained = train(MdpTask(), "~/run", size=5)
    sweep_here(ToyTask(), "~/sweep", num_samples=2)
    assert load_run("~/run").metrics == trained.metrics
    assert {str(x.relative_to(tmp_path)) for x in tmp_path.glob("*/*")} == {
        "home/run",
        "home/sweep",
    }


def test_inspect_shows_what_was_read(gamrl, tmp_path):
    (tmp_path / "x.csv").write_text("id;seq\n1;001\n2;001\n3;10\n")
    output = gamrl("inspect", tmp_path / "x.csv", "--column", "seq")[1]
    assert "records: 3 (2 distinct)" in output and "lengths: 2 to 3" in output


def test_the_version_is_printed(gamrl, capsys):
    with pytest.raises(SystemExit, match="0"):
        gamrl("--version")
    assert capsys.readouterr().out == f"gamrl-ray {version('gamrl-ray')}\n"


def test_no_module_needs_what_windows_lacks_in_order_to_load():
    lacking = "^(import|from) (resource|fcntl|pwd|grp|termios)\\b"
    sources = (path.read_text("utf-8") for path in ROOT.glob("gamrl_ray/**/*.py"))
    assert [bool(re.search(lacking, text, re.MULTILINE)) for text in sources].count(True) == 0
