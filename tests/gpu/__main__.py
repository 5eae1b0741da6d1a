"""`make test-gpu`: checks on a real GPU, with its timings beside one CPU core's."""

import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import torch

from gamrl_ray import MotifTask, train
from tests.gpu import cases, networks


def whole_run(folder):
    """A run of the motif study at its real size, which must reach the CPU's quality."""
    seconds = {}
    for device in ("cpu", "cuda"):
        started = time.perf_counter()
        metrics = train(MotifTask(), size=500, device=device).metrics
        seconds[device] = time.perf_counter() - started
        assert metrics["kl"] < 0.2 and metrics["ce_policy"] < 1.07 * metrics["entropy"], metrics
    return seconds


def main():
    if not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} finds no GPU, so nothing was checked.", file=sys.stderr)
        return 1
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'check':<44}{'result':<8}{'CPU, s':>9}{'GPU, s':>9}")
    checks = {name: partial(networks.check, *each) for name, each in networks.CASES.items()}
    checks |= {name: partial(cases.check, case) for name, case in cases.CASES.items()}
    checks |= {"a whole run, 500 strings": whole_run}
    failures = 0
    for name, check in checks.items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = "ok      " + "".join(f"{x:9.3f}" for x in check(Path(folder)).values())
            except ModuleNotFoundError as error:
                result, failures = f"FAILED: the package {error.name} is missing", failures + 1
            except Exception:
                result, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
        print(f"{name:<44}{result}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
