"""What an algorithm is given, and what it may need of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gamrl_ray.energy.pool import LogEnergy, Pool
from gamrl_ray.models.network import Network
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch

# Easier log-energies, which approach the true one as β rises from 0.
EnergyPath = Callable[[Batch, float], Tensor]


@dataclass(frozen=True)
class Traits:
    """What is known of an energy before any training."""

    bounded: bool
    positive: bool
    fitted_to_data: bool


@dataclass(frozen=True)
class Problem:
    energy: LogEnergy
    # The first proposal, and the policy's first weights. Usually the same network.
    prior: Sampler
    start: Network
    # A fixed weighted sample of p, on which progress is measured. Without one, nothing stops
    # training before its cap.
    yardstick: Pool | None
    validation: Batch | None = None
    # An upper bound on log P(x) - log prior(x).
    log_bound: float | None = None
    path: EnergyPath | None = None
    # For a GAM: its data, and the same problem posed on another prior.
    data: Batch | None = None
    refit: Callable[[Network, torch.Generator], "Problem"] | None = None
    # Curves to log, each a mean over the policy's samples.
    watched: Mapping[str, Callable[[Batch], Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class Schedule:
    """The size of rounds and the stopping rule, which all algorithms of a task share."""

    max_updates: int = 2500
    round_updates: int = 25
    batch_size: int = 64
    averaged_updates: int = 30
    target_ess: int = 1200
    max_draws: int = 40_000
    # After `patience` rounds that gain less than `tolerance` nats a sequence in KL(p‖π), the
    # learning rate falls to a third. The stall after the last of `decays` ends the run.
    patience: int = 3
    tolerance: float = 0.005
    decays: int = 2
    # Where KL is too noisy to steer by: run to the cap, under a learning rate that falls to 0.
    linear_decay: bool = False
