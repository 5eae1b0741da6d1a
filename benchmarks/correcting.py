"""Distance from p against time, for a poor policy alone, with quasi-rejection and with SMC."""

import math
from functools import partial

import torch
from matplotlib.figure import Figure

from benchmarks.measuring import save, seconds, show
from gamrl_ray import MotifTask
from gamrl_ray.contracts.enumeration import total_variation
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.table import RewardTable
from gamrl_ray.inference.enumeration import every_sequence, exact_pool
from gamrl_ray.inference.quasi_rejection import Pilot, QuasiRejection
from gamrl_ray.inference.smc import Smc
from gamrl_ray.models.twists.stored import restore_policy
from gamrl_ray.runs.single import run_alone
from gamrl_ray.seeding import CPU, stream
from gamrl_ray.sequences.batch import Batch

MOTIF, LENGTH, UPDATES = "1011001", 10, 20
BETAS, PARTICLES = (0.5, 1, 2, 4, 8, 16), (2, 4, 8, 16, 32, 64, 128)
SAMPLES, ALL_PARTICLES = 2000, 1_000_000


def distribution_of(smc: Smc, space: Batch, generator: torch.Generator) -> torch.Tensor:
    """Every particle counts, by its chance of being the run's sample."""
    row_of = RewardTable(space, torch.arange(len(space)).double())
    total = torch.zeros(len(space)).double()
    for _ in range(ALL_PARTICLES // (smc.particles * smc.runs_at_once)):
        found = smc.run(smc.runs_at_once, generator)
        chances = found.log_weights.softmax(1).flatten()
        total.index_add_(0, row_of(found.batch[chances > 0]).long(), chances[chances > 0])
    return total / total.sum()


def main() -> None:
    options = {"policy": "twisted", "automata": False, "max_updates": UPDATES}
    task = MotifTask(motif=MOTIF, length=LENGTH, energy="exact", **options)
    policy = restore_policy(run_alone(task, algorithm="contrastive_twist")[1], CPU)
    energy, generator = MotifProcess(MOTIF, LENGTH).log_prob, stream(0, "benchmark")
    whole = exact_pool(energy, every_sequence(2, LENGTH, LENGTH))
    log_policy = policy.log_prob(whole.batch)
    methods = {"the policy": [("", policy, whole.total_variation(log_policy))]}
    pilot = Pilot.of(whole, log_policy, torch.empty(len(whole), 0).double())
    thresholds = {beta: pilot.at(math.log(beta) + pilot.log_z) for beta in BETAS}
    methods["quasi-rejection"] = [
        (f"β = {beta}", QuasiRejection(energy, policy, each, LENGTH), each.total_variation)
        for beta, each in thresholds.items()
    ]
    methods["SMC"] = [
        (
            f"K = {x.particles}",
            x,
            total_variation(distribution_of(x, whole.batch, generator), whole.weights),
        )
        for x in (Smc(energy, policy, size) for size in PARTICLES)
    ]
    figure = Figure((5, 2.9), layout="constrained")
    axes = figure.subplots()
    for name, points in methods.items():
        times = [
            1e6 / SAMPLES * seconds(partial(x.sample, SAMPLES, generator), 3) for _, x, _ in points
        ]
        axes.semilogx(times, [distance for *_, distance in points], "o-", label=name, markersize=4)
        for (label, _, distance), taken in zip(points, times, strict=True):
            show(f"{name} {label}", f"total variation {distance:.4f} at {taken:,.0f} µs a sample")
    axes.set(xlabel="µs a sample", ylabel="total variation from p")
    save(figure, "correcting.png")
