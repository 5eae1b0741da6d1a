"""clusters/slurm.sbatch under a real slurmctld, with a slurmd on each of two machines."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from gamrl_ray import MotifTask
from gamrl_ray.results.folder import SweepFolder
from tests.cluster.machines import GATEWAY, Machine
from tests.support.toy import ROOT, outcomes, results, sweep_here, wait_until

pytestmark = pytest.mark.cluster
ADDRESSES = {"login": GATEWAY, "first": "10.77.0.2", "second": "10.77.0.3"}
CONFIG = """
ClusterName=test
SlurmctldHost=login
AuthType=auth/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=requeue_delay=1
AuthInfo=cred_expire=10
SlurmdParameters=config_overrides
StateSaveLocation=/tmp/slurm
SlurmdSpoolDir=/tmp/slurm
SlurmctldLogFile=/tmp/slurmctld.log
SlurmdLogFile=/tmp/slurmd.log
NodeName=first,second CPUs=4
PartitionName=all Nodes=first,second Default=YES
"""
SWEEP = "tests.support.slow:SlowMotif --preset smoke --motif 101101 --length 12 --sizes 50"


@pytest.fixture
def slurm(tmp_path):
    """The login node, a compute node, and the folder that all of them see."""
    shared, started = Path(tempfile.mkdtemp(dir="/var/tmp")), []
    (shared / "slurm.conf").write_text(CONFIG)
    (shared / "hosts").write_text(
        "127.0.0.1 localhost\n" + "".join(f"{y} {x}\n" for x, y in ADDRESSES.items())
    )
    (shared / "key").write_bytes(os.urandom(64))
    try:
        started.extend(Machine(name, tmp_path) for name in ADDRESSES)
        login, *nodes = started
        login.make_gateway()
        for machine in started:
            if machine is not login:
                machine.join(login, ADDRESSES[machine.name])
            machine.run(
                f"mount --bind {shared}/hosts /etc/hosts; mount --bind {shared} /etc/slurm; "
                f"mkdir /run/munge /tmp/slurm; install -m 600 {shared}/key /run/munge/key; "
                "munged --force --key-file=/run/munge/key --log-file=/tmp/munge.log "
                f"--seed-file=/tmp/seed; {'slurmctld' if machine is login else 'slurmd'}"
            )
        wait_until(lambda: "idle 2" in login.run("sinfo -h -o '%t %D'"), seconds=60)
        yield login, nodes[0], shared
    finally:
        for machine in started:
            machine.power_off()
        shutil.rmtree(shared)


def test_two_jobs_share_a_node_and_one_carries_on_after_its_time_limit(slurm, tmp_path):
    login, node, shared = slurm

    def submit(name, options, trials):
        script = f"{ROOT}/clusters/slurm.sbatch {SWEEP} --num-samples {trials} --out {name}"
        script += " --eval-seeds 2"
        own = f"PYTHONPATH={ROOT} WANDB_MODE=disabled sbatch --parsable --cpus-per-task=1"
        return login.run(f"cd {shared}; {own} -o {name}.log {options} {script}").strip()

    def log(name):
        return (shared / f"{name}.log").read_text()

    # Slurm signals 30 s before the limit, or up to a minute earlier.
    long = submit("long", "--nodes=2 --time=4 --signal=B:USR1@30", 100)
    short = submit("short", "--nodelist=first", 2)
    wait_until(
        lambda: outcomes(shared / "long") or long not in login.run("squeue -h -o %i").split(),
        seconds=400,
    )
    assert outcomes(shared / "long"), log("long")
    ports = re.findall(r"--gcs_server_port=(\d+)", node.run("pgrep -af gcs_server"))
    assert len(set(ports)) == 2
    stranger = node.run(f"HOME=$(mktemp -d) ray status --address first:{ports[0]} || true")
    assert "token" in stranger.lower() and "CPU" not in stranger, stranger
    assert node.run("stat -c %a /tmp/gamrl-*").split() == ["700", "700"]

    wait_until(lambda: not login.run("squeue -h"), seconds=1200)
    for job in (long, short):
        assert "JobState=COMPLETED" in login.run(f"scontrol show job {job}"), log("long") + log(
            "short"
        )
    assert "Stopped, and the work is kept" in log("long") and "104 runs, 2 at once" in log("long")
    assert "6 runs, 1 at once" in log("short") and len(outcomes(shared / "short")) == 6
    records = list(SweepFolder(shared / "long").records(print))
    assert {each.provenance["host"] for each in records} == {"first", "second"}
    wait_until(lambda: "raylet" not in node.run("cat /proc/[0-9]*/comm 2>&1 || true"), seconds=60)
    calm = tmp_path / "calm"
    sweep_here(MotifTask("smoke", "101101", 12), calm, sizes=[50], num_samples=100, eval_seeds=2)
    assert results(shared / "long") == results(calm)
