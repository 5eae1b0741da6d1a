import os

import pytest
import torch

from gamrl_ray.seeding import stream
from tests.support.tiny_lm import tiny_model

torch.set_num_threads(1)
# Tests never use the account or the cluster of whoever runs them.
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ |= {
    "COLUMNS": "200",
    "RAY_ADDRESS": "local",
    # Ray's workers otherwise yield to the other test process, and starve.
    "RAY_worker_niceness": "0",
    "WANDB_MODE": "disabled",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "WANDB_ERROR_REPORTING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(autouse=True, scope="session")
def memory_of_trusted_code(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data home"))


@pytest.fixture
def generator():
    return stream(0, "test")


@pytest.fixture
def gamrl(capsys):
    """Runs the command in this process, and gives its status, output and messages."""
    from gamrl_ray.cli.main import main

    def run(*arguments):
        status = main([str(each) for each in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def without_ray(monkeypatch):
    """For tests of the commands around a sweep. Ray takes half a minute to start and stop."""
    from tests.support.toy import InProcessWorkers

    monkeypatch.setattr("gamrl_ray.sweep.on_ray.workers.RayWorkers", lambda _: InProcessWorkers())
