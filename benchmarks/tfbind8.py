"""Exact KL on TFBind8, beside torchgfn's trajectory balance. Takes about ten minutes."""

import csv
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measuring import given_file, save, show
from benchmarks.peers import run_peer
from gamrl_ray import TableTask
from gamrl_ray.inference.enumeration import exact_pool
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU
from gamrl_ray.training.training import Training

# The peer's batch sizes and learning rates, and its seconds for each of them and for the best.
PEER_SETTINGS, TUNING_SECONDS, PEER_SECONDS = ((64, 1e-3), (64, 3e-3), (256, 3e-3)), 20, 300
SEEDS = 3
# Seconds, reward evaluations and exact KL.
Curve = list[tuple[float, float, float]]


def write_rewards(scores: Path, out: Path) -> None:
    """Each row scores an 8-mer and its reverse complement."""
    with scores.open(newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))[1:]
    found = {text: float(row[2]) for row in rows for text in row[:2]}
    least, most = min(found.values()), max(found.values())
    rewards = {x: max(10 * ((y - least) / (most - least)) ** 3, 0.001) for x, y in found.items()}
    with out.open("w", newline="") as file:
        csv.writer(file).writerows([("sequence", "reward"), *rewards.items()])


def ours(path: Path, seed: int) -> Curve:
    """At the defaults. Policies are judged once the clock has stopped."""
    task = TableTask(path, "sequence", "reward")
    replicate, snapshots = Replicate(task.default_sizes()[0], seed), []
    evaluation = task.evaluation(task.prepare(replicate, CPU), replicate, CPU)
    algorithm = task.algorithms()[task.default_algorithm()]
    training = Training(evaluation.problem, task.schedule(), algorithm.lr, seed)
    training.monitor.report = lambda point: snapshots.append((point, training.average.copy()))
    algorithm.run(training)
    whole = exact_pool(evaluation.problem.target, evaluation.support())
    if not seed:
        show("log Z", f"{whole.log_z:.6f}")
    return [
        (point["train_seconds"], point["energy_evaluations"], whole.kl(x.log_prob(whole.batch)))
        for point, x in snapshots[::3]
    ]


def peer(path: Path, seconds: float, *settings: float) -> Curve:
    return run_peer("torchgfn==2.4.1", "torchgfn_peer.py", path, seconds, *settings)


def _described(point: tuple[float, float, float]) -> str:
    return "KL {2:.4f} after {0:.1f} s and {1:,.0f} evaluations".format(*point)


def main() -> None:
    if (scores := given_file("SIX6")) is None:
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_rewards(scores, path := Path(scratch, "rewards.csv"))
        curves = [ours(path, seed) for seed in range(SEEDS)]
        best = min(PEER_SETTINGS, key=lambda each: peer(path, TUNING_SECONDS, *each)[-1][2])
        rival = peer(path, PEER_SECONDS, *best)
    for seed, curve in enumerate(curves):
        show(f"ours, seed {seed}", _described(curve[-1]))
        level = [point for point in curve if point[2] <= rival[-1][2]]
        show("  first at the peer's last KL", _described(level[0]) if level else "never")
    show("torchgfn, batch {}, lr {:g}".format(*best), _described(rival[-1]))

    figure = Figure((7, 2.9), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for label, curve in {"ours": curves[0][1:], "torchgfn": rival}.items():
            axes.loglog([x[column] for x in curve], [x[2] for x in curve], ".-", label=label)
        axes.set_xlabel(("seconds", "reward evaluations")[column])
    figure.axes[0].set_ylabel("exact KL(p‖π)")
    save(figure, "tfbind8.png")
