"""KL(p‖π) of copies and of twisted policies, at their defaults. Takes half an hour."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from benchmarks.measuring import given_file, show
from gamrl_ray import DataTask, MotifTask
from gamrl_ray.report.statistics import estimate
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.seeding import CPU
from gamrl_ray.storage import Bundle
from gamrl_ray.tasks.matching.task import MatchingTask

# A copy is slow on real data, and so far behind that two seeds show it.
SEEDS, COPY_SEEDS = range(5), 2
POLICIES = {
    "copy": {"policy": "copy"},
    "with automata": {"policy": "twisted"},
    "without": {"policy": "twisted", "automata": False},
}
LONG_MOTIF = "100010111110001101001110"


def energies() -> Iterator[tuple[str, MatchingTask, int]]:
    for size in (500, 5000):
        yield f"motif GAM, {size:,}", MotifTask(), size
    yield "exact", MotifTask(energy="exact"), 500
    yield "exact, 24 bits", MotifTask(motif=LONG_MOTIF, length=40, energy="exact"), 500
    if names := given_file("NAMES"):
        yield "names", DataTask(names, moment="ends:a=0.5"), 20_000
    if usf1 := given_file("USF1"):
        yield "usf1", DataTask(usf1, "seq", feature="contains:CACGTG"), 500
    if esol := given_file("ESOL"):
        yield "esol", DataTask(esol, "smiles", moment="contains:Cl=0.5"), 800


def measured(task: MatchingTask, replicate: Replicate, prepared: Bundle) -> Point:
    name = task.default_algorithm()
    algorithm = task.algorithms()[name]
    return task.run(prepared, replicate, algorithm, lambda point: None, CPU).metrics


def summary(runs: list[Point]) -> str:
    kl = estimate({(seed, ""): run["kl"] for seed, run in enumerate(runs)}, [""], len(runs))
    seconds = fmean(run["train_seconds"] for run in runs)
    error = fmean(run["kl_error"] for run in runs)
    return f"{kl.mean:.5f} ± {kl.margin:.5f} in {seconds:.1f} s; a run's error is {error:.5f}"


def main() -> None:
    for label, task, size in energies():
        replicates = [Replicate(size, seed, task.variants()[0]) for seed in SEEDS]
        shared = {each: task.prepare(each, CPU) for each in replicates}
        for kind in ["with automata"] if label.startswith("exact") else POLICIES:
            own = [*shared.items()][: COPY_SEEDS if kind == "copy" else None]
            runs = [measured(replace(task, **POLICIES[kind]), *each) for each in own]
            show(f"{label}: {kind}", summary(runs))
        show(f"{label}: r", f"{fmean(run['kl_prior'] for run in runs):.3f}")
