"""From `ray up` to `ray down`, over sshd, on machines that share no files."""

import pytest

from gamrl_ray import MotifTask
from gamrl_ray.results.folder import SweepFolder
from tests.cluster.machines import Machine
from tests.support.tiny_lm import tiny_model
from tests.support.toy import ROOT, ended, sweep_here, wait_until

pytestmark = pytest.mark.cluster
EDITS = {
    "192.0.2.1": "10.77.0.2",
    "192.0.2.2": "10.77.0.3",
    "ssh_user: you": "ssh_user: root",
    "~/.ssh/gamrl-ray": "~/key",
    # The machines share this one's cores and memory.
    "--disable-usage-stats": "--disable-usage-stats --num-cpus=1 --object-store-memory=200000000",
}
OWN_FEATURE = "def ones(text):\n    return text.count('1') / 8\n"


@pytest.fixture
def machines(tmp_path):
    started = []
    try:
        started.extend(Machine(name, tmp_path) for name in ("laptop", "head", "worker"))
        laptop, head, worker = started
        laptop.make_gateway()
        head.serve(laptop, "10.77.0.2")
        worker.serve(laptop, "10.77.0.3")
        config = (ROOT / "clusters/own-machines.yaml").read_text()
        for old, new in EDITS.items():
            config = config.replace(old, new)
        (laptop.home / "cluster.yaml").write_text(config)
        yield started
    finally:
        for machine in started:
            machine.power_off()


def ray(command, *arguments):
    quoted = " ".join(f"'{each}'" for each in arguments)
    return f"cd {ROOT}; RAY_UP_enable_autoscaler_v2=0 ray {command} ~/cluster.yaml {quoted}"


def hosts(folder):
    return [record.provenance["host"] for record in SweepFolder(folder).records(print)]


def test_a_cluster_runs_sweeps_on_both_nodes_and_survives_losing_one(machines, tmp_path, gamrl):
    laptop, head, worker = machines
    laptop.run(ray("up --yes"))
    stranger = laptop.run("HOME=$(mktemp -d) ray status --address 10.77.0.2:6379 || true")
    assert "token" in stranger.lower() and "CPU" not in stranger, stranger

    # The data and the user's code are on the head alone.
    (head.home / "mine.py").write_text(OWN_FEATURE)
    (head.home / "bits.txt").write_text("\n".join(f"{n * n:b}" for n in range(300)))
    arguments = "--feature mine:ones --hidden 8 --max-updates 100 --num-samples 16 --eval-seeds 2"
    assert "2 at once" in laptop.run(ray("exec", f"gamrl sweep data bits.txt {arguments}"))
    assert set(hosts(head.home / "results/data")) == {"head", "worker"}

    # So is a language model, and no machine reaches a hub.
    tiny_model(head.home / "model")
    arguments = "--length 3 --require word:ab --sizes 256 --num-samples 24 --eval-seeds 4"
    laptop.run(ray("exec", f"gamrl sweep lm model {arguments}"))
    assert set(hosts(head.home / "results/lm")) == {"head", "worker"}
    assert [len(list(x.home.glob(".cache/gamrl-ray/*/*.safetensors"))) for x in (head, worker)] == [
        0,
        1,
    ]

    arguments = "--preset smoke --motif 101101 --length 12 --num-samples 160 --eval-seeds 2"
    sweep = laptop.start(ray("exec", f"python gamrl-ray/sweeps/motif_sweep.py {arguments}"))
    wait_until(lambda: hosts(head.home / "results/motif").count("worker") >= 3, sweep)
    worker.power_off()
    assert len(hosts(head.home / "results/motif")) < 168
    status, output = ended(sweep)
    assert status == 0, output

    laptop.run(ray("rsync-down", "results/motif/", "/tmp/home/fetched/"))
    fetched, calm = laptop.home / "fetched", tmp_path / "calm"
    assert len(hosts(fetched)) == 168 and set(hosts(fetched)) == {"head", "worker"}
    assert len(list(fetched.glob("cache/*"))) == 2 * 3, "one prior for each size and seed"
    sweep_here(MotifTask("smoke", "101101", 12), calm, num_samples=160, eval_seeds=2)
    gamrl("tables", calm)
    assert (fetched / "tables/ratios.csv").read_text() == (calm / "tables/ratios.csv").read_text()

    assert "raylet" in head.run("cat /proc/[0-9]*/comm")
    laptop.run(ray("down --yes"))
    wait_until(lambda: "raylet" not in head.run("cat /proc/[0-9]*/comm 2>&1 || true"))
