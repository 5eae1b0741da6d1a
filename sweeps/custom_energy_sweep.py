"""A sweep on an energy of your own: a ring of 16 spins that like to agree with their neighbours."""

import sys

import torch

from gamrl_ray import Batch, EnergyTask, Vocabulary, run_sweep

SPINS, COUPLING, FIELD = 16, 0.6, 0.1


def log_energy(batch: Batch) -> torch.Tensor:
    """log P(x) for each row of `batch.tokens`, which index the vocabulary."""
    spins = 2.0 * batch.tokens - 1
    return (COUPLING * spins * spins.roll(1, dims=1) + FIELD * spins).sum(1)


task = EnergyTask(
    Vocabulary("du"), log_energy, max_length=SPINS, min_length=SPINS, feature=("fraction:u",)
)

if __name__ == "__main__":
    result = run_sweep(
        task,
        algorithms=["dpg_off", "trajectory_balance"],
        num_samples=4,
        eval_seeds=2,
        out=sys.argv[1] if len(sys.argv) > 1 else "results/ising",
    )
    print(f"gamrl tables {result.folder}")
