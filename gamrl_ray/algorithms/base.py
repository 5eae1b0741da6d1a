"""What an algorithm is, and the proposal swap that the off-policy ones share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from torch import Tensor

from gamrl_ray.algorithms.blind_spot import BlindSpot
from gamrl_ray.algorithms.problem import Traits
from gamrl_ray.algorithms.training import Training
from gamrl_ray.energy.pool import Pool
from gamrl_ray.errors import require
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.options import Choice, Space, Tunable, option
from gamrl_ray.records import Point
from gamrl_ray.sequences.batch import Batch

SwapTest = Literal["kl", "validation", "always", "never"]


@dataclass(frozen=True)
class Algorithm(Tunable, ABC):
    # If so, a run returns the policy that was closest to p, and otherwise the last.
    aims_at_target: ClassVar[bool] = False

    def check(self, traits: Traits) -> None:
        """Refuse an energy that this algorithm cannot match."""

    @abstractmethod
    def train(self, training: Training) -> None: ...


@dataclass(frozen=True)
class Minibatch:
    """Samples of m = ½(p + q), with log p and log q normalised and in float64."""

    batch: Batch
    log_target: Tensor
    log_proposal: Tensor

    @property
    def log_source(self) -> Tensor:
        return self.log_target.logaddexp(self.log_proposal) - math.log(2)


@dataclass(frozen=True)
class OffPolicy(Algorithm):
    """Samples come from a frozen proposal q, which π replaces when it is better."""

    aims_at_target = True

    swap_test: SwapTest = option("kl", "what must improve for π to become the proposal")
    swap_interval: int = option(1, "rounds between swap checks", least=1)
    swap_margin: float = option(0.0, "nats a sequence by which π must beat the proposal", least=0)

    def space(self) -> Space:
        return super().space() | {
            "swap_test": Choice(get_args(SwapTest)),
            "swap_interval": Choice((1, 2, 4)),
            "swap_margin": Choice((0.0, 0.02, 0.2)),
        }

    def pools(self, training: Training, by_token: bool = False) -> Iterator[tuple[Pool, Sampler]]:
        """Each round's samples and their proposal. Checks for a swap after the round's updates.

        With `by_token`, the proposal is always a network, and every sample is its own.
        """
        require(
            self.swap_test != "validation" or training.problem.validation is not None,
            "--swap-test validation needs validation data",
        )
        proposal = training.problem.start if by_token else training.problem.prior
        incumbent = training.measure_other(proposal)
        for number, _ in enumerate(training.rounds(), 1):
            pool = training.draw(proposal)
            if training.stalled and not by_token:
                pool = _without_blind_spot(training, pool, proposal)
            if not pool.ess:
                training.skip(training.updates_this_round())
                continue
            yield pool, proposal
            # The tests compare with the true target, which is not yet the aim while annealing.
            if training.annealing or (
                number % self.swap_interval == 0 and self._passes(training, incumbent)
            ):
                proposal, incumbent = training.average.copy(), training.measure()
                training.swaps += 1

    def _passes(self, training: Training, incumbent: Point) -> bool:
        validation = training.problem.validation
        if self.swap_test == "kl":
            return incumbent["kl"] - training.measure()["kl"] > self.swap_margin
        if self.swap_test == "validation" and validation is not None:
            gain = incumbent["ce_validation"] - training.measure()["ce_validation"]
            return gain * (float(validation.lengths.double().mean()) + 1) > self.swap_margin
        return self.swap_test == "always"


def _without_blind_spot(training: Training, pool: Pool, proposal: Sampler) -> Pool:
    prior, yardstick = training.problem.prior, training.problem.yardstick
    if proposal is prior or yardstick is None or training.rare:
        return pool
    spot = BlindSpot(proposal, yardstick)
    if spot.is_noticeable():
        pool = spot.patch(pool, training.sample(prior, training.schedule.max_draws))
        training.ess = pool.ess
    return pool


def from_both(training: Training, pool: Pool) -> Iterator[Minibatch]:
    """A round's batches, half from where p has mass and half from where q has."""
    for rows in training.minibatches(pool.weights + 1 / pool.draws):
        log_target = pool.log_energy[rows] - pool.log_z
        yield Minibatch(pool.batch[rows], log_target, pool.log_proposal[rows])


def require_positive(positive: object, algorithm: str) -> None:
    require(
        positive,
        f"{algorithm} needs P(x) > 0 everywhere, and this energy rules some sequences out: "
        "use dpg_off",
    )
