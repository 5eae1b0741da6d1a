"""The CPU time of the README's sweep. TRIALS, SIZES and SEEDS shrink it; BASELINE=DIR compares."""

import os
import tempfile
from collections import defaultdict
from statistics import fmean

from benchmarks.measuring import beside_baseline, show
from gamrl_ray import MotifTask, run_sweep


def measure() -> None:
    sizes = list(map(int, os.environ.get("SIZES", "").split())) or MotifTask().default_sizes()
    trials, seeds = int(os.environ.get("TRIALS", 200)), int(os.environ.get("SEEDS", 5))
    with tempfile.TemporaryDirectory() as out:
        budget = {"sizes": sizes, "num_samples": trials, "eval_seeds": seeds}
        records = run_sweep(
            MotifTask(), **budget, out=out, address="local", wandb_mode="disabled"
        ).records
    preparing = {(x.setting.size, x.setting.seed): x.provenance["prepare_seconds"] for x in records}
    show(
        "seconds to prepare and to run",
        f"{sum(preparing.values()):.0f} + {sum(x.seconds for x in records):.0f}",
    )
    by_cell = defaultdict(list)
    for record in (x for x in records if x.setting.phase == "eval"):
        by_cell[record.setting.size, record.setting.algorithm].append(record.metrics["ce_policy"])
    for (size, algorithm), values in sorted(by_cell.items()):
        show(f"  test CE at {size:,} strings, {algorithm}", f"{fmean(values):.4f}")


def main() -> None:
    beside_baseline(__name__)
