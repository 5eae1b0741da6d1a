"""What an algorithm is given, and what it may need of it."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gamrl_ray.energy.tilt import Term
from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.models.policy import Policy
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import Batch, Context

# Easier log-energies, which approach the true one as β rises from 0.
EnergyPath = Callable[[Batch, float], Tensor]


@dataclass(frozen=True)
class Traits:
    """What is known of an energy before any training."""

    bounded: bool
    positive: bool
    fitted_to_data: bool
    # Whether there is validation data.
    has_data: bool = True


@dataclass(frozen=True)
class Problem:
    energy: LogEnergy
    # The first proposal, and the policy's first weights. Usually the same network.
    prior: Sampler
    start: Policy
    # A fixed weighted sample of p, on which progress is measured. Without one, nothing stops
    # training before its cap.
    validation_sample: Pool | None
    validation: Batch | None = None
    # An upper bound on log P(x) - log prior(x).
    log_bound: float | None = None
    path: EnergyPath | None = None
    # For a GAM: its data, and the same problem posed on another prior.
    data: Batch | None = None
    refit: Callable[[Policy, torch.Generator], "Problem"] | None = None
    # Curves to log, each a mean over the policy's samples.
    watched: Mapping[str, Callable[[Batch], Tensor]] = field(default_factory=dict)
    # For a conditional problem: the next update's contexts, and the reward of their samples.
    contexts: Callable[[random.Random], Context] | None = None
    reward: Callable[[Batch], Tensor] | None = None
    # log P - log start, where that is known term by term.
    tilt: Sequence[Term] = ()
    # Whether `start` knows more of p than `prior` does, and so is the first proposal.
    start_leads: bool = False
    # Reaches modes of p that `prior` misses. It then takes the prior's place as a proposal.
    cover: Sampler | None = None
    # Evaluations of the energy that count as training's, though they came before it.
    energy_evaluations: int = 0
