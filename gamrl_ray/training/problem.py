"""What an algorithm is given, and what it may need of it."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from gamrl_ray.energy.target import Target
from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.guided import Guided
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.sequences.batch import Batch, Context


@dataclass(frozen=True)
class Traits:
    """What is known of an energy before any training."""

    bounded: bool
    positive: bool
    fitted_to_data: bool
    # Whether there is validation data.
    has_data: bool = True


@dataclass(frozen=True)
class Refit:
    """For a GAM that is fitted to data: the data, and the same problem on another prior."""

    data: Batch
    on_prior: Callable[[Model, torch.Generator], "Problem"]


@dataclass(frozen=True)
class Rewards:
    """For maximising a reward: an update's contexts, and the reward of each sample."""

    draw_contexts: Callable[[random.Random], Context]
    of: Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Problem:
    target: Target
    # The policy before training.
    start: Model
    # A fixed weighted sample of p, on which progress is measured. Without one, nothing stops
    # training before its cap.
    validation_sample: Pool | None
    # Held-out data, for the swap test and the search.
    validation: Batch | None = None
    refit: Refit | None = None
    rewards: Rewards | None = None
    # Curves to log, each a mean over the policy's samples.
    watched: Mapping[str, Callable[[Batch], Tensor]] = field(default_factory=dict)
    # A proposal that also reaches the modes of p that the prior misses, if there are any.
    cover: Sampler | None = None
    # Evaluations of the energy that count as training's, though they came before it.
    energy_evaluations: int = 0
    # Where samples are costly: those that all trials share, in place of fresh ones in each round.
    bank: Pool | None = None
    # More figures, from log π of the validation sample. A `distance` picks the best in KL's place.
    judge: Callable[[Tensor], dict[str, float]] | None = None

    @cached_property
    def log_bound(self) -> float | None:
        return self.target.log_bound(self.start.max_length)

    @property
    def starts_from_automata(self) -> bool:
        """Such a start is nearer to p than the prior is, and so is the first proposal."""
        if not isinstance(self.start, Twisted):
            return False
        return self.start.table.automaton_states > 0 or isinstance(self.start.prior, Guided)
