"""Twisted policies and exact figures, as users meet them."""

import math
import random

import pytest

from gamrl_ray import MotifTask, UserError, load_run, train
from gamrl_ray.report.publish import write_report
from gamrl_ray.results.folder import SweepFolder
from tests.support.enumeration import BITS, every_sequence
from tests.support.toy import sweep_here

SMALL = {"preset": "smoke", "motif": "10110", "length": 8}


@pytest.fixture
def words(tmp_path):
    source, path = random.Random(0), tmp_path / "words.txt"
    path.write_text("\n".join("".join(source.choices("abc", k=5)) for _ in range(400)))
    return path


def test_a_rare_exact_energy_needs_no_update():
    task = MotifTask("smoke", "100010111110001101001110", 40, "exact", policy="twisted")
    metrics = train(task).metrics
    assert metrics["kl"] < 1e-5 and metrics["updates"] == 0 and metrics["freq_policy"] == 1
    assert (metrics["log_z_lower"], metrics["log_z_upper"]) == pytest.approx((0, 0), abs=1e-4)
    assert "exact" not in metrics


def test_a_small_spaces_figures_are_those_of_enumeration():
    run = train(MotifTask(**SMALL, energy="exact"))
    texts = [text for text in BITS.decode(every_sequence(2, 8, 8)) if "10110" in text]
    scores, metrics, p = run.score(texts), run.metrics, 1 / len(texts)
    assert metrics["exact"] == 1 and metrics["kl_error"] == 0
    assert metrics["kl"] == pytest.approx(math.log(p) - p * sum(scores), abs=1e-9)
    assert metrics["tvd"] == pytest.approx(sum(max(p - math.exp(x), 0) for x in scores), abs=1e-9)
    assert metrics["kl_prior"] == pytest.approx(math.log(256 * p), abs=1e-5)


def test_a_new_data_run_is_twisted_and_samples_by_smc(gamrl, words, tmp_path):
    options = "--require contains:ab --moment ends:a=0.5 --hidden 8 --max-updates 5 --out"
    assert gamrl("train", "data", words, *options.split(), tmp_path / "run")[0] == 0
    run = load_run(tmp_path / "run")
    assert run.record.setting.algorithm == "dpg_baseline" and run.metrics["automaton_states"] > 1
    assert all("ab" in text for text in run.sample(5000, "policy")) and run.score(["aaaaa"]) == [
        -math.inf
    ]
    status, output, messages = gamrl("sample", tmp_path / "run", "-n", 300, "--particles", 8)
    assert status == 0 and output.split() == run.sample(300, particles=8)
    assert float(messages.split()[2][:-1]) == pytest.approx(run.metrics["log_z"], abs=0.02)


def test_an_algorithm_that_needs_a_twist_gets_one_unless_that_is_ruled_out():
    assert train(MotifTask(**SMALL), algorithm="contrastive_twist").metrics["automaton_states"]
    with pytest.raises(UserError, match="needs --policy twisted"):
        train(MotifTask(**SMALL, policy="copy"), algorithm="contrastive_twist")


@pytest.mark.parametrize(
    ("automata", "note"), [(True, "the features' automata: all"), (False, "without automata: all")]
)
def test_tables_say_what_a_policy_had_and_what_is_exact(automata, note, tmp_path):
    task = MotifTask(**SMALL, energy="exact", policy="twisted", automata=automata)
    sweep_here(task, tmp_path, algorithms=["dpg_off"], num_samples=1, eval_seeds=1)
    write_report(SweepFolder(tmp_path).ranking(print), tmp_path)
    text = (tmp_path / "league.md").read_text()
    assert note in text and text.count("Twisted") == 1 and "exact, by enumeration" in text
