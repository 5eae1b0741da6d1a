"""The README's figure: CE/H against |D| as published and for sweeps of the motif study."""

import argparse
import csv
from pathlib import Path

from matplotlib.figure import Figure

from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.tasks.motif.presets import PUBLISHED_RATIOS, PUBLISHED_SIZES

RATIO = "ce_dpg_over_entropy"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=SweepFolder, metavar="DIR")
    parser.add_argument("--out", type=Path, default="docs/data-efficiency.png")
    arguments = parser.parse_args()

    figure = Figure((7, 2.9), layout="constrained")
    axes, ticks = figure.subplots(), set(PUBLISHED_SIZES)
    axes.plot(PUBLISHED_SIZES, PUBLISHED_RATIOS[RATIO], "s--", color="0.45", label="published")
    for folder in arguments.folders:
        rows = list(csv.DictReader((folder.tables / "ratios.csv").read_text().splitlines()))
        sizes, means = [int(x["size"]) for x in rows], [float(x[RATIO]) for x in rows]
        margins = [float(x[f"{RATIO}_hi"] or x[RATIO]) - float(x[RATIO]) for x in rows]
        preset = folder.read_plan().options["preset"]
        axes.errorbar(sizes, means, margins, marker="o", markersize=4, capsize=2, label=preset)
        ticks.update(sizes)
    axes.axhline(1, color="k", linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="training strings, |D|", ylabel="test CE of π / true entropy")
    axes.set_xticks(sorted(ticks), [f"{size:,}" for size in sorted(ticks)])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(arguments.out, dpi=110)
