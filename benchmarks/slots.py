"""How busy the default grid keeps 64 logical cores, with trials that sleep. Needs 16 GB."""

import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

from benchmarks.idle import IdleTask
from benchmarks.measuring import show
from gamrl_ray import run_sweep
from gamrl_ray.sweep.on_ray.cluster import environment

SLOTS = 64


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as register,
        tempfile.TemporaryDirectory() as out,
        environment({"RAY_OVERRIDE_RESOURCES": f'{{"CPU": {SLOTS}}}'}),
        redirect_stderr(StringIO()),
    ):
        task = IdleTask(Path(register), SLOTS)
        result = run_sweep(task, num_samples=200, out=out, address="local", wandb_mode="disabled")
    spans = [(each.metrics["started"], each.metrics["ended"]) for each in result.records]
    first, last = min(spans)[0], max(end for _, end in spans)
    searching = max(x.metrics["started"] for x in result.records if x.setting.phase == "search")
    most = max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)
    show("trials at once", f"at most {most}")
    for label, until in {"until the last trial starts": searching, "to the end": last}.items():
        busy = sum(max(min(end, until) - start, 0) for start, end in spans)
        show(f"slots in use, {label}", f"{busy / (until - first) / SLOTS:.0%}")
