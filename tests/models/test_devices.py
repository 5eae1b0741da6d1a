"""Precision and memory, whose switches and errors exist without a GPU too."""

import subprocess
import sys

import pytest
import torch

from gamrl_ray import UserError
from gamrl_ray.models.devices import run_conditions

# In a process of its own, since PyTorch cannot go back from its new switches to its old ones.
TF32 = """
import torch
from gamrl_ray.models.devices import full_precision

backends = torch.backends
switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn

def check():
    before = [each.fp32_precision for each in switches]
    with full_precision():
        assert [each.fp32_precision for each in switches] == ["ieee"] * 3
    assert [each.fp32_precision for each in switches] == before == ["tf32"] * 3

backends.cuda.matmul.allow_tf32 = True
check()
assert backends.cuda.matmul.allow_tf32 and backends.cudnn.allow_tf32
torch.set_float32_matmul_precision("highest")
backends.cudnn.allow_tf32 = False
for each in switches:
    each.fp32_precision = "tf32"
check()
"""


def test_tf32_is_off_during_a_run_whichever_switch_turned_it_on():
    subprocess.run([sys.executable, "-c", TF32], check=True)


def test_a_full_gpu_gets_advice():
    with pytest.raises(UserError, match="lower --batch-size"), run_conditions():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
