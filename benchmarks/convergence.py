"""Seconds of training to CE/H ≤ 1.005 and motif frequency ≥ 0.99 on the exact energy."""

import math
import time
from statistics import median

import torch

from benchmarks import plain
from benchmarks.measuring import seconds, show
from benchmarks.sampling import white_noise
from gamrl_ray.algorithms.dpg_off import DpgOff
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.results.plan import FIRST_TUNING_SEED
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import CPU, stream
from gamrl_ray.tasks.motif.task import MotifTask
from gamrl_ray.training.training import Training

MOTIFS = ("10001011111000", "1011100111001", "1000101000101")
PLAIN_RATES = (3e-3, 1e-2, 3e-2)
# The plain way's time, in multiples of ours: for each learning rate, and then for each motif.
TUNING_TIME, TIME_LIMIT = 8, 20
Snapshots = list[tuple[float, Lstm]]


class Trial:
    """Policies are judged once the clock has stopped, on strings that training never saw."""

    def __init__(self, motif: str, seed: int) -> None:
        self.task, self.seed = MotifTask(motif=(motif,), energy="exact"), seed
        replicate = Replicate(500, seed, motif)
        self.evaluation = self.task.evaluation(self.task.prepare(replicate, CPU), replicate, CPU)
        self.process = MotifProcess(motif, self.task.length)

    def ours(self) -> Snapshots:
        algorithm, snapshots = DpgOff(), []
        problem = self.evaluation.problem
        training = Training(problem, self.task.schedule(), algorithm.lr, self.seed)
        progress = training.state.progress
        training.monitor.report = lambda _: snapshots.append(
            (progress.seconds, training.average.copy())
        )
        algorithm.train(training)
        return snapshots

    def plain(self, lr: float, limit: float) -> Snapshots:
        problem, snapshots, started = self.evaluation.problem, [], time.perf_counter()
        torch.manual_seed(self.seed)
        for policy in plain.train(problem.start, self.process.motif, problem.validation, lr):
            snapshots.append((time.perf_counter() - started, policy.copy()))
            if snapshots[-1][0] > limit:
                break
        return snapshots

    def ratio(self, policy: Lstm) -> float:
        return -float(policy.log_prob(self.evaluation.test).mean()) / self.process.entropy()

    def time_to_target(self, snapshots: Snapshots) -> float:
        generator = stream(self.seed, "benchmark")
        for elapsed, policy in snapshots:
            if self.ratio(policy) <= 1.005:
                samples = policy.sample(10_000, generator)
                if self.process.has_motif(samples).double().mean() >= 0.99:
                    return elapsed
        return math.inf


def main() -> None:
    ours = {}
    for motif in MOTIFS:
        times = [(trial := Trial(motif, seed)).time_to_target(trial.ours()) for seed in range(5)]
        ours[motif] = median(times)
        show(
            f"{motif}: ours", f"{ours[motif]:.1f} s; by seed " + " ".join(f"{x:.1f}" for x in times)
        )

    tuning, reached = Trial(MOTIFS[0], FIRST_TUNING_SEED), {}
    usual = min(median(ours.values()), 30)
    for lr in PLAIN_RATES:
        reached[lr] = min(tuning.ratio(x) for _, x in tuning.plain(lr, TUNING_TIME * usual)[-5:])
        show(f"the plain way at lr {lr:g}, in {TUNING_TIME}× our time", f"CE/H {reached[lr]:.3f}")
    for motif, our_time in ours.items():
        trial = Trial(motif, 0)
        snapshots = trial.plain(min(reached, key=reached.get), TIME_LIMIT * min(our_time, 30))
        taken = trial.time_to_target(snapshots)
        figure = f"{taken:.0f} s, {taken / our_time:.1f}× ours"
        if taken == math.inf:
            elapsed, policy = snapshots[-1]
            figure = (
                f"over {elapsed / our_time:.0f}× ours; stopped at CE/H {trial.ratio(policy):.3f}"
            )
        show(f"{motif}: the plain way, seed 0", figure)

    # With a motif of one bit, every batch has weight and costs an update.
    validation = trial.evaluation.problem.validation
    for preset in ("compact", "paper"):
        rounds = plain.train(white_noise(preset), "1", validation, 1e-5)
        rate = plain.BATCH * plain.BATCHES_BETWEEN_SWAPS / seconds(rounds.__next__, repeats=1)
        show(f"the plain way's pace with the {preset} network", f"{rate:,.0f} episodes/s")
