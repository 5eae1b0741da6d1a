"""`python` and `sh` examples are run. `bash` ones take long, so only their flags are checked."""

import re
import runpy
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from gamrl_ray.cli.main import main
from tests.support.toy import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "CHANGELOG.md"]
TRAINING = ("sweep", "train")
SCRIPTS = {
    r"python \S*sweeps/motif_sweep.py": "gamrl sweep motif",
    r"python analysis/(\w+).py": r"gamrl \1",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch, capsys, without_ray):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    runpy.run_path("example.py", run_name="__main__")
    assert capsys.readouterr().out


@pages_with("sh")
def test_shell_examples_run(page, tmp_path, monkeypatch, gamrl, without_ray):
    """gamrl runs in this process, which spares each command the import of PyTorch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for script in blocks(page, "sh"):
        for step in re.split(r"^(gamrl .*)$", script.replace("\\\n", ""), flags=re.MULTILINE):
            if not step.startswith("gamrl "):
                subprocess.run(["sh", "-ec", step], check=True)
                continue
            command, _, file = step.partition(" > ")
            status, output, said = gamrl(*shlex.split(command, comments=True)[1:])
            assert status == 0 and (output or said), (step, said)
            if file:
                Path(file).write_text(output)


@pages_with("bash")
def test_long_examples_use_flags_that_exist(page, capsys):
    text = "".join(blocks(page, "bash")).replace("\\\n", "")
    for script, command in SCRIPTS.items():
        text = re.sub(script, command, text)
    commands = re.findall(r"gamrl (\w[^#'\n]*)", text)
    assert commands or "make " in text
    for words in map(shlex.split, commands):
        with suppress(SystemExit):
            task = [
                "motif" if x.startswith("--") else x for x in words[1:2] if words[0] in TRAINING
            ]
            main([words[0], *task, "--help"])
        known = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert known and {word for word in words if word.startswith("--")} <= set(known)


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]+)#?([\w-]*)\)", page.read_text("utf-8")):
        content = (page.parent / target).read_bytes().lower().replace(b",", b"")
        assert not anchor or f"#-{anchor}\n".encode() in content.replace(b" ", b"-")
