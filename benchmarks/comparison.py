"""Every algorithm, tuned alike, as a copy and as a twist. Takes about an hour of one core."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from benchmarks.measuring import FIGURES, given_file, show
from benchmarks.tfbind8 import write_rewards
from gamrl_ray import MotifTask, TableTask, UserError, run_sweep
from gamrl_ray.report.statistics import Values, differences, estimate, paired_tests
from gamrl_ray.tasks.matching.task import MatchingTask

TRIALS, SEEDS, UPDATES, BASELINE = 12, 8, 400, "dpg_off"
OUT = FIGURES / "comparison"
# A problem, a kind of policy and an algorithm.
Entry = tuple[str, str, str]


def problems() -> Iterator[tuple[str, MatchingTask, int]]:
    yield "motif", MotifTask(motif="10001011", length=16, max_updates=UPDATES, target_ess=600), 500
    if scores := given_file("SIX6"):
        OUT.mkdir(parents=True, exist_ok=True)
        write_rewards(scores, path := OUT / "rewards.csv")
        task = TableTask(path, "sequence", "reward", max_updates=UPDATES, batch_size=128)
        yield "tfbind8", task, 64


def suitable(task: MatchingTask, size: int) -> Iterator[str]:
    for name, algorithm in task.algorithms().items():
        # It refits its target, so its KL is from another p.
        if name != "distill_cyclic":
            with suppress(UserError):
                task.check(size, algorithm)
                yield name


def swept(problem: str, policy: str, task: MatchingTask, size: int) -> dict[Entry, Values]:
    """The winners' KL. A sweep that is already there carries on."""
    task = replace(task, policy=policy)
    names = [*suitable(task, size)]
    runs = run_sweep(
        task, out=OUT / f"{problem}-{policy}", sizes=[size], algorithms=names,
        num_samples=TRIALS * len(names), eval_seeds=SEEDS, wandb_mode="disabled",
    ).runs  # fmt: skip
    return {
        (problem, policy, str(name)): {(x, ""): y for x, y in zip(own.seed, own.kl, strict=True)}
        for name, own in runs[runs["role"] == "winner"].groupby("algorithm")
    }


def main() -> None:
    kls: dict[Entry, Values] = {}
    for problem, task, size in problems():
        for policy in ("copy", "twisted"):
            kls |= swept(problem, policy, task, size)
    pairs = {
        (entry, rival): differences(kls[entry], kls[rival])
        for entry in kls
        for rival in ((*entry[:2], BASELINE), (entry[0], "copy", entry[2]))
        if rival != entry and rival in kls
    }
    gaps = paired_tests(pairs, {key: estimate(x, [""], SEEDS) for key, x in pairs.items()}, [""])
    show("paired differences under one Holm correction", str(len(gaps)))
    for entry, values in kls.items():
        kl = estimate(values, [""], SEEDS)
        claims = [
            f"; {'above' if gap.mean > 0 else 'below'} {rival[1]} {rival[2]}, p = {gap.p:.2g}"
            for (own, rival), gap in gaps.items()
            if own == entry and gap.mean and gap.is_clear
        ]
        show(" ".join(entry), f"KL {kl.mean:.4f} ± {kl.margin:.4f}" + "".join(claims))
