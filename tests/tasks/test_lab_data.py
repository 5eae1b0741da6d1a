"""RNA, slow features, and samples that are filtered."""

import json
import math
import random
import re

import pytest

from gamrl_ray import DataTask, Vocabulary, load_run, train
from gamrl_ray.features.specs import parse_feature

pytestmark = pytest.mark.xdist_group("lab data")
CALLS = []


def has_gg(text):
    CALLS.append(text)
    return "GG" in text


def in_any_order(text):
    return None if "UUU" in text else "".join(sorted(text))


def rna_file(folder, n, shortest, longest):
    source, path = random.Random(0), folder / "rna.txt"
    texts = ["".join(source.choices("ACGU", k=source.randint(shortest, longest))) for _ in range(n)]
    path.write_text("\n".join(texts))
    return path, set(texts)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path, texts = rna_file(folder := tmp_path_factory.mktemp("rna"), 400, 3, 5)
    train(DataTask(path, require="rna:AC", hidden=8, max_updates=10), folder / "run", size=100)
    path.unlink()
    return folder / "run", texts


def test_rna_has_one_strand(tmp_path):
    bases = Vocabulary("ACGU")
    batch = bases.encode(["UGUAC", "GUACA", "CCCCC"])
    found = [
        parse_feature(f"{kind}:UGUAH", bases).measure(batch).tolist() for kind in ("rna", "dna")
    ]
    assert found == [[1, 0, 0], [1, 1, 0]]
    path, _ = rna_file(tmp_path, 50, 5, 9)
    assert not DataTask(path, feature="rna:UGUA").cautions()
    assert "use rna:" in DataTask(path, feature="dna:UGUA").cautions()[0]


def test_novelty_is_judged_against_the_whole_file(trained, gamrl):
    folder, known = trained
    drawn = gamrl("sample", folder, "-n", 2000)[1].split()
    novel = sum(text not in known for text in drawn) / 2000
    metrics = load_run(folder).metrics
    assert metrics["novel"] == pytest.approx(novel, abs=0.04) and novel < 0.95 - metrics["copied"]
    status, output, said = gamrl("sample", folder, "-n", 2000, "--report")
    assert output.split() == drawn and f"novel: {novel:.1%}" in said and "log Z" in said
    assert f"unique: {len(set(drawn)) / 2000:.1%}" in said and "meet rna:AC: 100.0%" in said

    status, output, said = gamrl("sample", folder, "-n", 60, "--unique", "--novel")
    counts = [int(x) for x in re.search(r"Drew (\d+) samples, dropped (\d+)", said).groups()]
    assert (
        status == 0 and len(set(output.split()) - known) == 60 == counts[0] - counts[1] < counts[0]
    )


def test_a_canonical_form_decides_what_is_the_same(trained, gamrl):
    folder, known = trained
    flags = "--unique", "--novel", "--canonical", f"{__name__}:in_any_order", "--format", "jsonl"
    _, output, said = gamrl("sample", folder, "-n", 200, *flags)
    rows = [json.loads(line) for line in output.splitlines()]
    forms = [in_any_order(row["text"]) for row in rows]
    assert forms and len(set(forms) - {None, *map(in_any_order, known)}) == len(forms)
    assert f"only {len(forms)} of the 200" in said and "not valid" in said
    run = load_run(folder)
    for key in ("text", "tokens"):
        assert run.score([x[key] for x in rows]) == pytest.approx(
            [x["log_prob"] for x in rows], abs=1e-5
        )
    prior = run.score([row["text"] for row in rows], "prior")
    assert [row["log_energy"] for row in rows] == pytest.approx(prior, abs=1e-5)


def test_a_budget_bounds_the_calls_and_no_text_is_given_twice(tmp_path):
    path, known = rna_file(tmp_path, 100, 14, 16)
    task = DataTask(path, moment=f"{__name__}:has_gg=0.8", hidden=8, max_calls=8000)
    CALLS.clear()
    metrics = train(task).metrics
    samples = [text for text in CALLS if text not in known]
    assert 4000 < len(samples) <= 8000 and len(set(samples)) == len(samples)
    assert metrics[f"moment_ebm:{__name__}:has_gg"] == pytest.approx(0.8, abs=0.07)


def test_a_file_with_repeats_gives_its_own_moments_to_the_data_and_the_prior(tmp_path):
    texts = ["3067"] * 3000 + [str(n) for n in range(1000, 9999, 13)]
    (path := tmp_path / "numbers.txt").write_text("\n".join(texts))
    run = train(DataTask(path, feature="ends:7", hidden=16, max_updates=10, split_seed=3))
    share = sum(text.endswith("7") for text in texts) / len(texts)
    assert run.metrics["moment_data:ends:7"] == pytest.approx(share, abs=0.01)
    assert math.exp(run.score(["3067"], "prior")[0]) == pytest.approx(0.81, abs=0.03)


def test_by_default_d_is_the_whole_training_split(tmp_path):
    (path := tmp_path / "numbers.txt").write_text("\n".join(map(str, range(50_000))))
    assert DataTask(path, feature="length").default_sizes() == (50_000 - 2 * 2000,)
