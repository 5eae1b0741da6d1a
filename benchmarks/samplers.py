"""TPE against random search at an equal budget, for dpg_off on 500 motif strings."""

import shutil
import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from statistics import fmean

from benchmarks.measuring import show
from gamrl_ray import MotifTask, run_sweep
from gamrl_ray.report.statistics import estimate
from gamrl_ray.sweep.on_ray.cluster import ray_session

TRIALS, SEARCH_SEEDS = 20, range(5)
# With so few updates, the settings decide how far a run gets.
TASK = MotifTask(max_updates=250)
SETTINGS = {"sizes": [500], "algorithms": ["dpg_off"], "eval_seeds": 2, "search_batch": 4}
SEARCH = ["lr=1e-4..1e-1", "batch_size=16..128"]


def search(sampler: str, seed: int, scratch: Path) -> dict[str, float]:
    out, cache = scratch / f"{sampler}-{seed}", scratch / "tpe-0/cache"
    if cache.exists():
        shutil.copytree(cache, out / "cache")
    with redirect_stderr(StringIO()):
        runs = run_sweep(
            TASK, out=out, num_samples=TRIALS, search=SEARCH, sampler=sampler, search_seed=seed,
            wandb_mode="disabled", **SETTINGS,
        ).runs  # fmt: skip
    trials, winner = (runs[runs["role"] == role] for role in ("trial", "winner"))
    return {
        "best validation CE": trials["ce_validation"].min(),
        "the winner's test CE": winner["ce_policy"].mean(),
        "the winner's KL": winner["kl"].mean(),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, ray_session(None, []):
        tpe, random = (
            [search(sampler, seed, Path(scratch)) for seed in SEARCH_SEEDS]
            for sampler in ("tpe", "random")
        )
    for name in tpe[0]:
        first, second = ([each[name] for each in found] for found in (tpe, random))
        gaps = {(seed, ""): a - b for seed, (a, b) in enumerate(zip(first, second, strict=True))}
        gap = estimate(gaps, [""], len(gaps))
        figure = f"{fmean(first):.4f}, {fmean(second):.4f}; {gap.mean:+.4f} ± {gap.margin:.4f}"
        show(f"{name}: TPE, random; the difference", figure)
