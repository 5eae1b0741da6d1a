"""The mirror, in moto's S3 and in a plain folder."""

import shutil
import signal

import pytest

from gamrl_ray import MotifTask, UserError, load_run, run_sweep
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.mirror import Mirror
from gamrl_ray.storage import Bundle
from gamrl_ray.sweep.mirroring import Mirroring
from tests.support.toy import (
    ToyTask,
    ended,
    outcomes,
    results,
    start_sweep,
    sweep_here,
    wait_until,
)

MOTIF = MotifTask("smoke", "1011", 8, max_updates=30, round_updates=10)
SETTINGS = {"sizes": [50], "algorithms": ["dpg_off"], "num_samples": 1, "eval_seeds": 2}
FLAGS = "--preset smoke --motif 1011 --length 8 --max-updates 30 --round-updates 10 --sizes 50"
FLAGS += " --algorithms dpg_off --num-samples 1 --eval-seeds 2"


@pytest.mark.soak
def test_a_new_head_carries_on_from_the_mirror_and_its_checkpoints(aws, tmp_path, gamrl):
    s3, uri = aws.client("s3", "us-east-1"), "s3://results/motif"
    s3.create_bucket(Bucket="results")

    def held(folder):
        return s3.list_objects_v2(Bucket="results", Prefix=f"motif/{folder}/").get("Contents", [])

    def start(head):
        own = "--mirror", uri, "--out", tmp_path / head, "--checkpoint-seconds=0"
        return start_sweep(*FLAGS.split(), *own, task="tests.support.slow:SlowMotif")

    first = start("first")
    wait_until(lambda: held("records") and any((tmp_path / "first").glob("checkpoints/*")), first)
    first.send_signal(signal.SIGTERM)
    status, output = ended(first)
    assert status == 130 and "Carry on with" in output and "SIGTERM" not in output, output
    assert any(each["Size"] for each in held("checkpoints"))
    assert " of 3 runs have ended" in gamrl("status", uri)[1]
    done = {path.name: path.read_bytes() for path in (tmp_path / "first").glob("records/*")}
    shutil.rmtree(tmp_path / "first")

    status, output = ended(start("second"))
    assert status == 0 and f"Carrying on from {uri}" in output and "warning" not in output, output
    assert all((tmp_path / "second/records" / k).read_bytes() == v for k, v in done.items())
    assert not any(each["Size"] for each in held("checkpoints"))
    assert not (tmp_path / "second/checkpoints").exists()
    sweep_here(MOTIF, tmp_path / "calm", **SETTINGS)
    assert results(tmp_path / "second") == results(tmp_path / "calm")
    assert (
        gamrl("tables", uri, "--out", tmp_path / "tables")[1]
        == gamrl("tables", tmp_path / "calm")[1]
    )
    assert load_run(uri).sample(5) == load_run(tmp_path / "calm").sample(5)


def test_an_outage_delays_only_the_copy(aws, tmp_path, capsys):
    uri = "s3://late/toy"
    sweep_here(ToyTask(), tmp_path / "sweep", num_samples=4)
    assert len(run_sweep(ToyTask(), out=tmp_path / "sweep", mirror=uri).records) == 14
    assert f"{uri} is behind" in capsys.readouterr().err
    aws.client("s3", "us-east-1").create_bucket(Bucket="late")
    run_sweep(ToyTask(), out=tmp_path / "sweep", mirror=uri)
    assert Mirror(uri).pull(SweepFolder(tmp_path / "copy"))
    assert outcomes(tmp_path / "copy") == outcomes(tmp_path / "sweep")


def test_a_mirror_takes_each_change_once_and_no_other_sweep(tmp_path):
    ours, other = SweepFolder(tmp_path / "ours"), SweepFolder(tmp_path / "other")
    sweep_here(ToyTask(), ours.path, num_samples=4, fails=lambda x: x.seed == 3)
    mirror = Mirror(str(tmp_path / "mirror"))
    assert next(iter(list(mirror.push(ours)))) == "sweep.json" and not list(mirror.push(ours))
    sweep_here(ToyTask(), ours.path, retry_failed=True)
    assert sum(name.startswith("records/") for name in Mirror(mirror.uri).push(ours)) == 2
    assert outcomes(tmp_path / "mirror") == outcomes(ours.path)
    sweep_here(ToyTask(), other.path, num_samples=2)
    for attempt in (Mirror(mirror.uri).pull, lambda x: list(Mirror(mirror.uri).push(x))):
        with pytest.raises(UserError, match="holds another sweep"):
            attempt(other)
    sweep_here(ToyTask(), other.path, num_samples=4)  # as by a head that met an outage
    assert list(Mirror(mirror.uri).push(other)) and Mirror(mirror.uri).pull(other)
    with pytest.raises(UserError, match="no place for a mirror"):
        Mirror("nowhere://x")


def test_an_older_copys_failure_never_replaces_the_mirrors_result(tmp_path):
    old, new = SweepFolder(tmp_path / "old"), SweepFolder(tmp_path / "new")
    sweep_here(ToyTask(), old.path, num_samples=2, fails=lambda x: x.seed == 3)
    shutil.copytree(old.path, new.path)
    sweep_here(ToyTask(), new.path, retry_failed=True)
    for folder in (new, old):
        list(Mirror(str(tmp_path / "mirror")).push(folder))
    assert outcomes(tmp_path / "mirror") == outcomes(new.path) != outcomes(old.path)
    Mirror(str(tmp_path / "mirror")).pull(old)
    assert outcomes(old.path) == outcomes(new.path)


def test_a_checkpoint_that_has_gone_from_the_mirror_stops_no_push(tmp_path):
    folder, mirror = SweepFolder(tmp_path / "sweep"), Mirror(str(tmp_path / "mirror"))
    sweep_here(ToyTask(), folder.path, num_samples=2, stop_after=1)
    Bundle().write(checkpoint := folder.checkpoint_path("0" * 16))
    list(mirror.push(folder))
    checkpoint.unlink()
    (tmp_path / "mirror/checkpoints" / checkpoint.name).unlink()
    sweep_here(ToyTask(), folder.path)
    assert list(mirror.push(folder)) and outcomes(tmp_path / "mirror") == outcomes(folder.path)


def test_googles_store_is_given_up_on_while_it_is_down(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("gamrl_ray.results.mirror.RETRY_SECONDS", 1)
    uri = "gs://anonymous@bucket/sweep?scheme=http&endpoint_override=127.0.0.1:9"
    Mirroring(SweepFolder(tmp_path), uri).pull()
    assert "the sweep goes on from" in capsys.readouterr().err
