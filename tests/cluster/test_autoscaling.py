"""Ray's real autoscaler over its local fake nodes, in the shape of cluster.yaml."""

import json

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config

from gamrl_ray import MotifTask
from tests.cluster.machines import Machine
from tests.support.toy import ROOT, ended, outcomes, results, sweep_here, wait_until

pytestmark = pytest.mark.cluster
MEMORY = {"object_store_memory": 200_000_000}
HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
LOCAL = (
    "export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=secret "
    f"RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ WANDB_MODE=disabled PYTHONPATH={ROOT};"
)
START = (
    "RAY_FAKE_CLUSTER=1 AUTOSCALER_UPDATE_INTERVAL_S=1 RAY_enable_autoscaler_v2=1 "
    f"RAY_CLOUD_INSTANCE_ID={HEAD_ID} RAY_OVERRIDE_NODE_ID_FOR_TESTING={HEAD_ID} "
    "ray start --head --num-cpus=0 --disable-usage-stats --object-store-memory=200000000 "
    "--include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml > ~/start.log 2>&1"
)
# The driver's home is not the head's, as on another machine.
ELSEWHERE = "mkdir -p /tmp/other; cd /tmp/other; export HOME=/tmp/other;"


def head_of(folder, workers, kind, **resources):
    """As an external provider, since Ray's wheel lacks the defaults that the fake type loads."""
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    types = config["available_node_types"]
    types["head"] |= {"node_config": {}, "max_workers": 0}
    types["gpu_worker"] |= {"node_config": {}, "max_workers": workers}
    types["gpu_worker"]["resources"] = {"CPU": 1} | MEMORY | resources
    types["ray.head.default"] = types.pop("head")
    provider = {
        "type": "external",
        "module": f"tests.cluster.providers.{kind}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
    }
    provider |= {
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
    }
    config |= {"provider": provider, "max_workers": workers, "idle_timeout_minutes": 0.2}
    config |= {"head_node_type": "ray.head.default", "file_mounts": {}, "setup_commands": []}
    head = Machine("head", folder)
    (head.home / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))
    return head


def workers_of(head):
    listing = "import json, ray; ray.init('auto'); print(json.dumps(ray.nodes()))"
    nodes = json.loads(head.run(f'{LOCAL} python -c "{listing}" 2>/dev/null').splitlines()[-1])
    return [x["NodeID"] for x in nodes if x["Alive"] and x["Resources"].get("CPU")]


def test_a_sweep_scales_from_zero_loses_a_worker_and_lets_the_workers_go(tmp_path):
    head = head_of(tmp_path, 2, "FakeMultiNodeProvider")
    try:
        head.run(f"{LOCAL} {START}")
        assert not workers_of(head)
        flags = (
            "--preset smoke --motif 101101 --length 12 --sizes 50 --num-samples 12 --eval-seeds 2"
        )
        own = "--address 127.0.0.1:6379 --checkpoint-seconds 0 --out out"
        sweep = head.start(
            f"{LOCAL} {ELSEWHERE} gamrl sweep tests.support.slow:SlowMotif {flags} {own}"
        )
        out = head.disk / "other/out"
        wait_until(lambda: len(list(out.glob("checkpoints/*"))) == 2 and outcomes(out), sweep, 400)
        lost = workers_of(head)[0]
        head.run(f"kill -9 $(pgrep -f '[r]aylet/raylet .*node_id={lost}')")
        status, output = ended(sweep)
        assert status == 0 and "16 runs, 2 at once" in output, output
        assert lost not in workers_of(head)
        wait_until(lambda: not workers_of(head))
    finally:
        head.power_off()
    calm = tmp_path / "calm"
    sweep_here(MotifTask("smoke", "101101", 12), calm, sizes=[50], num_samples=12, eval_seeds=2)
    assert results(out) == results(calm)


def test_a_sweep_that_gets_no_worker_says_so(tmp_path):
    head = head_of(tmp_path, 1, "NoQuota", GPU=1)
    try:
        head.run(f"{LOCAL} {START}")
        sweep = head.start(f"{LOCAL} cd; gamrl sweep motif --preset smoke > log 2>&1")
        log = head.home / "log"
        wait_until(lambda: log.exists() and "autoscaler reports" in log.read_text(), sweep)
        (said,) = [line for line in log.read_text().splitlines() if "Waiting" in line]
        assert "--gpus-per-trial 0.25" in said and "gpu_worker: LaunchFailed" in said, said
        assert "the quota is 0" in head.run(f"cat {said.split()[-4]}")
    finally:
        head.power_off()
