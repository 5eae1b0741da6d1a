"""The sweep's own cost, with records and offline W&B, beside the stock parts."""

import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

from ray import tune
from ray.air.integrations.wandb import WandbLoggerCallback
from ray.tune.search.optuna import OptunaSearch

from benchmarks.idle import POINTS, IdleTask, loss_at
from benchmarks.measuring import show
from gamrl_ray import run_sweep
from gamrl_ray.cli.main import main as gamrl
from gamrl_ray.sweep.on_ray.cluster import ray_session

STOCK_TRIALS = 8


def ours(trials: int, out: Path) -> tuple[float, float]:
    """Seconds a trial from the first run to the last W&B file, and the driver's peak MB."""
    with redirect_stderr(StringIO()):
        result = run_sweep(
            IdleTask(), num_samples=trials - 50, out=out, address="local", wandb_mode="offline"
        )
    first = min(record.metrics["started"] for record in result.records)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (time.time() - first) / len(result.records), peak


def stock(out: Path) -> float:
    def trial(config: dict[str, float]) -> None:
        started = time.time()
        for _ in range(POINTS):
            tune.report({"loss": loss_at(config["lr"]), "started": started})

    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    logger = WandbLoggerCallback("benchmark", settings={"x_disable_stats": True})
    with ray_session(None, []), redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        search = OptunaSearch(metric="loss", mode="min")
        results = tune.Tuner(
            trial,
            param_space={"lr": tune.loguniform(1e-3, 1e-1)},
            tune_config=tune.TuneConfig(
                search_alg=search, num_samples=STOCK_TRIALS, reuse_actors=True
            ),
            run_config=tune.RunConfig(storage_path=str(out), verbose=0, callbacks=[logger]),
        ).fit()
        return (time.time() - min(each.metrics["started"] for each in results)) / STOCK_TRIALS


def tables(folder: Path, out: Path) -> tuple[float, dict[str, bytes]]:
    started = time.perf_counter()
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        gamrl(["tables", str(folder), "--out", str(out)])
    return time.perf_counter() - started, {x.name: x.read_bytes() for x in out.iterdir()}


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        for trials in (200, 2000):
            folder = Path(scratch, str(trials))
            each, peak = fresh.submit(ours, trials, folder).result()
            show(f"ours, {trials:,} trials", f"{each:.3f} s a trial; the driver at {peak:.0f} MB")
        each = fresh.submit(stock, Path(scratch, "stock")).result()
        show(
            f"OptunaSearch and WandbLoggerCallback, {STOCK_TRIALS} trials", f"{each:.2f} s a trial"
        )
        (taken, first), (_, second) = (
            fresh.submit(tables, folder, Path(scratch, name)).result() for name in "ab"
        )
        same = "the same bytes" if first and first == second else "DIFFERENT bytes"
        show("tables for 2,000 runs", f"{taken:.1f} s; a second time, {same}")
