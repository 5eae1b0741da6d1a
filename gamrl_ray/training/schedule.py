"""The size of rounds, the learning rate's decay and the stopping rule."""

import math
from dataclasses import dataclass, replace
from typing import Self

LEAST_SHARE = 0.25


@dataclass
class Stalls:
    """What the stopping rule remembers."""

    best_kl: float = math.inf
    # Since KL last fell, or since the learning rate did.
    rounds: int = 0
    decays: int = 0
    is_warming: bool = False


@dataclass(frozen=True)
class Schedule:
    """All algorithms of a task share one."""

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
    # Large steps wreck a policy that is near p. So the rate starts where the decays would end,
    # and triples after each round until KL is below this.
    warm_up_until_kl: float | None = None
    # Where KL is too noisy to steer by: run to the cap, under a learning rate that falls to 0.
    linear_decay: bool = False
    # The share of the updates over which it falls, at the end.
    decaying_share: float = 1.0
    # If KL(p‖r) is below this, there is less to learn, and the run is shortened.
    shortened_below_kl: float = 0.0
    adam_memory: float = 0.99
    # Ends the run, where the estimate of KL is sharp enough to tell.
    enough_kl: float = 1e-6
    # Of a twisted policy, at each measurement.
    own_samples: int = 500
    # Of the energy. No round begins past this.
    max_evaluations: float = math.inf

    def for_distance(self, kl: float) -> Self:
        """Given KL(p‖r)."""
        if kl >= self.shortened_below_kl or not self.shortened_below_kl:
            return self
        share = max(math.sqrt(max(kl, 0) / self.shortened_below_kl), LEAST_SHARE)
        rounds = math.ceil(share * self.max_updates / self.round_updates)
        return replace(self, max_updates=min(rounds * self.round_updates, self.max_updates))

    def spent(self, updates: int, evaluations: int) -> float:
        """The share of whichever cap is nearer."""
        return max(updates / self.max_updates, evaluations / self.max_evaluations)

    def linear_factor(self, updates: int, evaluations: int = 0) -> float:
        return min(1.0, (1 - self.spent(updates, evaluations)) / self.decaying_share)

    def has_stalled(self, stalls: Stalls, kl: float, is_rare: bool) -> bool:
        """Take note of a round's KL."""
        stalls.rounds += 1
        if kl < stalls.best_kl - self.tolerance:
            stalls.best_kl, stalls.rounds = kl, 0
        # Far from p or on a rare target, noise hides slow progress, so wait longer for it.
        return stalls.rounds >= self.patience * (3 if kl > 0.5 or is_rare else 1)
