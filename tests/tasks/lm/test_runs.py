"""Whole runs on a tiny model: their figures against enumeration, and using them afterwards."""

import csv
import itertools
import json
import re
import shutil
import sys

import pytest
import torch

from gamrl_ray import LmTask, UserError, load_run, train
from gamrl_ray.models.pretrained import loading
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU
from gamrl_ray.storage import Bundle
from gamrl_ray.sweep.on_ray.capacity import gpu_share
from tests.support.lm_space import LENGTH, ROWS, TEXTS, log_prior
from tests.support.tiny_lm import END_TOKEN, tiny_model
from tests.support.toy import sweep_here

HAS_WORD = torch.tensor(["ab" in re.findall(r"\w+", text) for text in TEXTS])
HAS_C = torch.tensor(["c" in text for text in TEXTS]).double()


def exact(run, model, prompt=(END_TOKEN,)):
    """log P, and KL(p‖π)."""
    weight = run.stored.lm.info["energy"]["weights"]["contains:c"]
    energy = (log_prior(model, prompt) + weight * HAS_C).masked_fill(~HAS_WORD, -torch.inf)
    target, policy = energy.log_softmax(0)[HAS_WORD], torch.tensor(run.score(ROWS))[HAS_WORD]
    return energy, float(target.exp() @ (target - policy))


def task_of(model, **options):
    return LmTask(model, LENGTH, require="word:ab", moment="contains:c=0.4", **options)


@pytest.fixture(scope="module")
def stored(tiny, tmp_path_factory):
    train(task_of(tiny), out := tmp_path_factory.mktemp("run"), size=8000)
    return out


def test_a_twists_figures_are_the_exact_ones(tiny, stored):
    run = load_run(stored)
    (energy, kl), metrics = exact(run, tiny), run.metrics
    target = energy.softmax(0)
    assert float(target @ HAS_C) == pytest.approx(0.4, abs=0.025)
    assert metrics["log_z"] == pytest.approx(float(energy.logsumexp(0)), abs=0.02)
    assert metrics["kl"] == pytest.approx(kl, abs=4 * metrics["kl_error"] + 0.003)
    from_prior = target[HAS_WORD] @ (target.log() - log_prior(tiny))[HAS_WORD]
    assert metrics["kl_prior"] == pytest.approx(float(from_prior), abs=0.06)
    assert kl < 0.3 * run.record.curve[0]["kl"] and kl < 0.03
    assert metrics["moment_policy:word:ab"] == pytest.approx(1) and not run.record.warnings
    alone = torch.tensor([row[:1] in ([4], [5]) or row[:2] == [0, 1] for row in ROWS])
    assert 1 <= metrics["position_ebm:word:ab"] <= 3 - float(target[alone].sum())


@pytest.mark.parametrize(
    ("policy", "algorithm", "lr"),
    [
        ("lora", "dpg_off", 2e-2),
        ("copy", "dpg_on", 3e-3),
        ("copy", "distill", 3e-3),
        ("twisted", "contrastive_twist", 1e-2),
        ("twisted", "log_variance", 1e-2),
    ],
)
def test_other_policies_and_losses_learn_and_are_stored(tiny, tmp_path, policy, algorithm, lr):
    # Rejection keeps about one draw in thirty.
    size, more = (16_000, {"target_ess": 2000}) if algorithm == "distill" else (3000, {})
    task = task_of(tiny, policy=policy, **more)
    fresh = train(task, tmp_path, size=size, algorithm=algorithm, lr=lr)
    run = load_run(tmp_path)
    kl = exact(run, tiny)[1]
    assert run.sample(20) == fresh.sample(20) and kl < 0.6 * run.record.curve[0]["kl"]
    assert run.metrics["kl"] == pytest.approx(kl, abs=4 * run.metrics["kl_error"] + 0.01)
    shapes = [x.shape for x in Bundle.read(tmp_path / "model.safetensors").arrays.values()]
    assert ((16, 64) in shapes and (64, 16) in shapes) == (policy == "copy")


def test_each_prompt_has_its_own_z_and_some_are_unseen(tiny, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("a\nc c c\nab b\nb\n")
    task = task_of(tiny, prompts=path)
    run = train(task, size=8000)
    seen, unseen = ([each.text for each in part] for part in task.split_prompts)
    assert len(unseen) == 1 and run.stored.lm.info["prompts"] == seen
    for suffix, texts in {"": seen, "_unseen": unseen}.items():
        found = [exact(run.given(x), tiny, task.tokenizer.tokens_of(x)) for x in texts]
        log_z = sum(float(energy.logsumexp(0)) for energy, _ in found) / len(found)
        assert run.metrics[f"log_z{suffix}"] == pytest.approx(log_z, abs=0.04)
        kl, error = sum(kl for _, kl in found) / len(found), run.metrics[f"kl_error{suffix}"]
        assert run.metrics[f"kl{suffix}"] == pytest.approx(kl, abs=4 * error + 0.005)
        if not suffix:
            mean = sum(float(energy.softmax(0) @ HAS_C) for energy, _ in found) / len(found)
            assert mean == pytest.approx(0.4, abs=0.03)


def is_rare(text):
    return text.endswith("cc")


def test_many_prompts_do_not_inflate_a_rare_features_weight(tiny, tmp_path):
    prompts = ["".join(each) for each in itertools.product("abc", repeat=4)]
    (path := tmp_path / "prompts.txt").write_text("\n".join(prompts))
    task = LmTask(tiny, LENGTH, prompts=path, moment=f"{__name__}:is_rare=0.7")
    info = task.prepare(Replicate(4000, 0), CPU).info
    used = int(re.search(r"moments on (\d+) of", info["warnings"][0])[1])
    rare, (weight,) = (
        torch.tensor([*map(is_rare, TEXTS)]).double(),
        info["energy"]["weights"].values(),
    )
    means = [
        float((log_prior(tiny, task.tokenizer.tokens_of(x)) + weight * rare).softmax(0) @ rare)
        for x in info["prompts"][:used]
    ]
    assert sum(means) / used == pytest.approx(0.7, abs=0.1)


def test_examples_give_the_targets_and_a_chat_model_its_template(tmp_path):
    model = tiny_model(tmp_path / "chat", chat_template="c{{ messages[0].content }}<end>")
    (path := tmp_path / "examples.txt").write_text("c\nabc\nb\nbbbbc\n")
    run = train(LmTask(model, LENGTH, "ab", feature="contains:c", examples=path), size=2000)
    assert run.metrics["moment_data:contains:c"] == 0.5 and run.stored.context.inputs.rows() == [
        [6, 4, 3]
    ]
    assert run.metrics["moment_policy:contains:c"] == pytest.approx(0.5, abs=0.08)


def test_samples_are_scored_by_their_own_tokens(stored, gamrl, tmp_path):
    status, output, _ = gamrl("sample", stored, "-n", 40, "--format", "jsonl")
    rows = [json.loads(line) for line in output.splitlines()]
    assert (
        status == 0
        and [row["text"] for row in rows] == gamrl("sample", stored, "-n", 40)[1].splitlines()
    )
    assert all(len(x["tokens"]) == LENGTH or x["tokens"][-1] == END_TOKEN for x in rows)
    (path := tmp_path / "samples.jsonl").write_text(output)
    scores = list(map(float, gamrl("score", stored, path, "--model", "target")[1].split()))
    assert scores == pytest.approx([row["log_prob"] for row in rows], abs=1e-4)
    for method in (["--particles", 8], ["--beta", 2], ["--prompt", "c c", "--unique"]):
        lines = gamrl("sample", stored, "-n", 5, *method)[1].splitlines()
        assert len(lines) == 5 and all(re.search(r"\bab\b", line) for line in lines)


def test_a_sweep_gives_tables_and_a_config_that_repeats_it(tiny, tmp_path, gamrl):
    sweep_here(task_of(tiny), tmp_path / "sweep", sizes=[128], num_samples=4, eval_seeds=2)
    assert gamrl("tables", tmp_path / "sweep")[0] == 0
    with (tmp_path / "sweep/tables/league.csv").open() as file:
        assert [
            float(row["moment_policy:word:ab"]) for row in csv.DictReader(file)
        ] == pytest.approx([1, 1])
    status, output, _ = gamrl("train", "--from", tmp_path / "sweep", "--out", tmp_path / "again")
    assert status == 0 and json.loads(output)["kl"] == load_run(tmp_path / "sweep").metrics["kl"]
    config = tmp_path / "sweep/config.yaml"
    config.write_text(config.read_text().replace("remote_code: false", "remote_code: true"))
    assert (
        f"give --trust {tiny}" in gamrl("sweep", "--config", config, "--out", tmp_path / "new")[2]
    )


def test_another_revision_is_refused(tmp_path):
    train(task_of(tiny_model(tmp_path / "model")), tmp_path / "run", size=64)
    tiny_model(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="has changed: its revision is"):
        load_run(tmp_path / "run").sample(1)


def test_pickles_and_remote_code_are_loaded_only_if_asked_for(tiny, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    pickled, coded = (shutil.copytree(tiny, tmp_path / name) for name in ("pickled", "coded"))
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    with pytest.raises(UserError, match="give --allow-pickle"):
        train(task_of(pickled), size=64)
    train(task_of(pickled, allow_pickle=True), tmp_path / "run", size=64)
    with pytest.raises(UserError, match="give --trust"):
        load_run(tmp_path / "run").sample(1)
    assert load_run(tmp_path / "run", trust=[str(pickled)]).sample(1)

    config = json.loads((coded / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "mine.Config"}
    (coded / "config.json").write_text(json.dumps(config))
    (coded / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert train(task_of(coded), size=64).sample(1)
    (coded / "config.json").write_text(json.dumps(config | {"model_type": "mine"}))
    with pytest.raises(UserError, match="give --trust-remote-code"):
        train(task_of(coded), size=64)
    assert not (tmp_path / "ran").exists()


def test_bad_input_gets_one_line(tiny, tmp_path, gamrl, monkeypatch, capsys):
    def error(model, *more):
        status, _, said = gamrl(
            "train", "lm", model, "--require=word:ab", "--size=64", *more, "--out", tmp_path / "x"
        )
        assert status == 2 and said.count("\n") == 1, said
        return said

    bert = tiny_model(tmp_path / "bert", "bert")
    capsys.readouterr()
    assert "past" in error(tiny, "--prompt", "c" * 20) and "no model's folder" in error("./none")
    assert "not a causal" in error(bert)
    monkeypatch.setattr(loading, "memory_of", lambda device: 1000)
    assert "GB, and the CPU has" in error(tiny)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'gamrl-ray[lm]'" in error(tiny)


def test_the_share_of_a_gpu_follows_the_model(tiny):
    assert task_of(tiny).needs().gpu_bytes < task_of(tiny, policy="copy").needs().gpu_bytes
    small, large = (task_of(tiny, policy="lora", batch_size=n).needs().gpu_bytes for n in (32, 64))
    assert large - small == small - task_of(tiny).needs().gpu_bytes > 0
    assert [gpu_share(x) for x in (0, 3e9, 4e9, 7e9, 40e9)] == [0.25, 0.25, 1 / 3, 0.5, 1]


def ends_in_c(text):
    return text.endswith("c")


@pytest.mark.parametrize("policy", ["twisted", "lora"])
def test_every_sample_meets_a_black_box_requirement(tiny, policy):
    run = train(LmTask(tiny, LENGTH, require=f"{__name__}:ends_in_c", policy=policy), size=256)
    assert sum(map(ends_in_c, run.sample(200, "policy"))) < 150
    assert all(map(ends_in_c, run.sample(200)))
    allowed = torch.tensor([*map(ends_in_c, TEXTS)])
    target = log_prior(tiny).masked_fill(~allowed, -torch.inf).softmax(0)
    density = torch.tensor(run.score(ROWS, "target")).softmax(0)
    assert float((density - target).abs().sum() / 2) < 0.05


def test_bfloat16_survives_forgotten_traces_and_a_reload(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("gamrl_ray.models.pretrained.traces.KEPT_FLOATS", 0)
    task = LmTask(tiny, 12, moment="contains:c=0.7", precision="bfloat16", automata=False)
    metrics = train(task, tmp_path, size=256, lr=1e-9).metrics
    assert metrics["kl_from_prior"] < 1e-5 and metrics["kl_from_prior_error"] < 1e-5
    assert load_run(tmp_path).stored.lm.prior.base.model.dtype == torch.bfloat16


def test_lora_on_a_model_that_peft_cannot_adapt_gets_one_line(tmp_path):
    with pytest.raises(UserError, match="use --policy twisted"):
        train(task_of(tiny_model(tmp_path, "mamba"), policy="lora"), size=64)
