"""What every algorithm that matches a distribution must do. A check that has no say gives None."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gamrl_ray.contracts.enumeration import expect, total_variation
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.target import Target
from gamrl_ray.energy.twisting import twisted_start
from gamrl_ray.errors import DivergedError, UserError
from gamrl_ray.inference.enumeration import every_sequence, exact_pool
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.models.network import Architecture
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.training import Training

SPACE = every_sequence(2, 4)
NOISE = Lstm(2, 4, Architecture(), 0).make_white_noise(0, 4)
SHORT = Schedule(max_updates=30, round_updates=10, target_ess=300)
LONG = Schedule(max_updates=1000, batch_size=256, target_ess=4000, tolerance=1e-4)
# In total variation. The start is over 0.3 away.
CLOSE = 0.02


def soft(batch: Batch) -> Tensor:
    return (
        1.5 * MotifProcess("101", 4).has_motif(batch) + 0.25 * (batch.tokens == 0).sum(1).double()
    )


def hard(batch: Batch) -> Tensor:
    return soft(batch).masked_fill(batch.padded_to(4).tokens[:, 1] != 0, -math.inf)


def ready(
    algorithm: Algorithm,
    energy: LogEnergy,
    schedule: Schedule,
    seed: int = 0,
    validation: Batch | None = None,
) -> Training:
    bound = float((energy(SPACE) - NOISE.log_prob(SPACE)).max())
    exact = exact_pool(energy, SPACE) if bound > -math.inf else None
    data = SPACE if validation is None else validation
    start = NOISE if "copy" in algorithm.policies else twisted_start(NOISE, (), 0)[0]
    problem = Problem(Target(NOISE, energy=energy, given_bound=bound), start, exact, data)
    training = Training(problem, schedule, algorithm.lr, seed)
    algorithm.set_up(training)
    return training


def trained(algorithm: Algorithm, training: Training) -> Tensor:
    """The last policy's distribution, and not the best's, which could hide a fault."""
    try:
        algorithm.train(training)
    except DivergedError:
        return torch.full((len(SPACE),), math.nan)
    return training.average.log_prob(SPACE).exp()


def _distance(algorithm: Algorithm, energy: LogEnergy) -> float:
    found = trained(algorithm, ready(algorithm, energy, LONG))
    return total_variation(found, energy(SPACE).softmax(0))


def reaches_the_target(algorithm: Algorithm) -> str | None:
    if not algorithm.aims_at_target:
        return None
    distance = _distance(algorithm, soft)
    expect(
        distance < CLOSE,
        f"it ends at a total variation of {distance:.3g} from p, and not below {CLOSE}",
    )
    return f"it reaches p, to a total variation of {distance:.2g}"


def reaches_or_refuses_a_target_with_zeros(algorithm: Algorithm) -> str | None:
    try:
        algorithm.check(Traits(bounded=True, positive=False, fitted_to_data=False))
    except UserError:
        return "it refuses an energy that rules sequences out"
    if not algorithm.aims_at_target:
        return None
    distance = _distance(algorithm, hard)
    expect(
        distance < CLOSE,
        f"where P(x) can be 0, it ends at a total variation of {distance:.3g} from p: mend "
        "that, or set needs_positive_energy = True",
    )
    return f"it reaches a p that rules sequences out, to {distance:.2g}"


def depends_on_the_seed_alone(algorithm: Algorithm) -> str:
    def result(shift: float = 0, seed: int = 0) -> Tensor:
        return trained(algorithm, ready(algorithm, lambda x: soft(x) + shift, SHORT, seed))

    first = result()
    expect(torch.equal(first, result()), "one seed gives two results")
    expect(total_variation(first, result(seed=1)) > 1e-3, "two seeds give one result")
    for shift in (1000, -1000):
        expect(
            total_variation(first, result(shift)) < 1e-5,
            f"adding {shift} to log P changes the result",
        )
    return "the seed decides the result, and the scale of P does not"


def carries_on_from_its_state(algorithm: Algorithm) -> str | None:
    if type(algorithm).train is not Algorithm.train:
        return None
    schedule, saved = replace(SHORT, max_updates=60, patience=1, tolerance=0.1), []
    whole, resumed = (ready(algorithm, soft, schedule) for _ in range(2))
    whole.between_rounds = lambda state: saved.append(state.to_bundle())
    expected = trained(algorithm, whole)
    resumed.state.load(saved[2])
    expect(
        torch.equal(trained(algorithm, resumed), expected),
        "it keeps something outside its LossState",
    )
    return "a run carries on exactly from its stored state"


ALGORITHM_CHECKS = (
    reaches_the_target,
    reaches_or_refuses_a_target_with_zeros,
    depends_on_the_seed_alone,
    carries_on_from_its_state,
)
