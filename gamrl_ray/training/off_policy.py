"""The off-policy source: samples of a frozen proposal q, which π replaces when it is better."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import torch

from gamrl_ray.errors import require
from gamrl_ray.inference.pool import Pool, draw_until
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.options import Choice, Conditions, Space, option
from gamrl_ray.results.records import Point
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.annealing import RARE_ESS, ease
from gamrl_ray.training.blind_spot import BlindSpot
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.training import Training

SwapTest = Literal["kl", "validation", "always", "never"]


@dataclass(frozen=True)
class OffPolicy(Algorithm):
    aims_at_target = True
    # Minibatches follow p, or the even mixture of p and q.
    resamples: ClassVar[Literal["target", "mixture"]] = "mixture"
    # If so, the proposal is always a policy, and every sample is its own.
    by_token: ClassVar[bool] = False

    swap_test: SwapTest = option("kl", "what must improve for π to become the proposal")
    swap_interval: int = option(1, "rounds between swap checks", least=1)
    swap_margin: float = option(0.0, "nats a sequence by which π must beat the proposal", least=0)

    def space(self) -> Space:
        return super().space() | {
            "swap_test": Choice(get_args(SwapTest)),
            "swap_interval": Choice((1, 2, 4)),
            "swap_margin": Choice((0.0, 0.02, 0.2)),
        }

    def unused_when(self) -> Conditions:
        return {
            "swap_interval": {"swap_test": ["never"]},
            "swap_margin": {"swap_test": ["always", "never"]},
        }

    def sample(self, training: Training) -> tuple[Pool, Sampler]:
        return self._sample(training, self.by_token)

    def _sample(self, training: Training, by_token: bool) -> tuple[Pool, Sampler]:
        """A round's samples, and the proposal that they came from."""
        problem, state, progress = training.problem, training.state, training.state.progress
        require(
            self.swap_test != "validation" or problem.validation is not None,
            "--swap-test validation needs validation data",
        )
        if problem.bank is not None and not by_token:
            progress.ess = problem.bank.ess
            return problem.bank, problem.start
        proposal: Sampler = problem.cover or problem.target.prior
        if state.proposal or by_token or problem.starts_from_automata:
            proposal = state.proposal or problem.start
        if progress.incumbent is None:
            progress.incumbent = training.monitor.measure(proposal)
            progress.energy_evaluations += training.monitor.own_samples
        pool = _draw(training, proposal)
        if state.stalls.rounds and not by_token:
            pool = _without_blind_spot(training, pool, proposal)
        progress.ess = pool.ess
        if not pool.ess:
            training.skip(training.updates_this_round())
        return pool, proposal

    def weigh(self, training: Training, drawn: tuple[Pool, Sampler]) -> Iterable[Minibatch]:
        pool, proposal = drawn
        if not pool.ess:
            return ()
        self.check_positive(pool.log_energy.isfinite().all())
        log_target = log_source = pool.log_energy - pool.log_z
        weights = pool.weights
        if self.resamples == "mixture":
            weights = weights + 1 / pool.draws
            log_source = log_target.logaddexp(pool.log_proposal) - math.log(2)
        columns = log_target, pool.log_proposal, log_source, pool.log_energy
        rows, size = torch.cat(training.minibatches(weights)), training.schedule.batch_size
        # Gathered once for the round, so that each minibatch is only a view.
        chosen = Minibatch(pool.batch, *columns, proposal=proposal)[rows]
        return (chosen[start : start + size] for start in range(0, len(rows), size))

    def swap(self, training: Training, measured: Point) -> None:
        state, progress = training.state, training.state.progress
        if progress.incumbent is None:  # the bank has stood in for a proposal
            return
        is_due = progress.rounds % self.swap_interval == 0 and self._passes(training, measured)
        # The tests compare with the true target, which is not yet the aim while annealing.
        if progress.ess and (is_due or progress.annealing):
            state.proposal, progress.swaps = state.average.copy(), progress.swaps + 1
            progress.incumbent = measured

    def pools(self, training: Training, by_token: bool = False) -> Iterator[tuple[Pool, Sampler]]:
        """For a `train` of your own: each round's samples and their proposal."""
        while training.begin_round():
            pool, proposal = self._sample(training, by_token)
            if pool.ess:
                yield pool, proposal
            self.swap(training, training.evaluate())
            training.end_round()

    def _passes(self, training: Training, latest: Point) -> bool:
        validation, incumbent = training.problem.validation, training.state.progress.incumbent
        if self.swap_test == "kl" and incumbent and "kl" in latest:
            return incumbent["kl"] - latest["kl"] > self.swap_margin
        if self.swap_test == "validation" and incumbent and validation is not None:
            gain = incumbent["ce_validation"] - latest["ce_validation"]
            return gain * (float(validation.lengths.double().mean()) + 1) > self.swap_margin
        return self.swap_test == "always"


def _draw(training: Training, proposal: Sampler) -> Pool:
    """A round's samples, as many as the target ESS takes."""
    schedule, problem, progress = training.schedule, training.problem, training.state.progress
    is_first, known = progress.rounds <= 1, problem.validation_sample
    if progress.annealing:
        pool = training.sample(proposal, schedule.max_draws // 2)
    else:
        sizes, log_z = (
            (schedule.target_ess, schedule.max_draws),
            known.log_z if known else -math.inf,
        )
        pool = draw_until(problem.target, proposal, *sizes, training.generator, log_z)
        training.counted(pool)
    if problem.target.path is None:
        return pool
    if is_first and pool.ess < min(RARE_ESS, schedule.target_ess):
        progress.beta, progress.annealing = 0.0, True
    return ease(pool, problem.target.path, progress) if progress.annealing else pool


def _without_blind_spot(training: Training, pool: Pool, proposal: Sampler) -> Pool:
    problem = training.problem
    prior, known = problem.cover or problem.target.prior, problem.validation_sample
    if proposal is prior or known is None or training.state.progress.beta is not None:
        return pool
    spot = BlindSpot(proposal, known)
    if spot.is_noticeable():
        return spot.patch(pool, training.sample(prior, training.schedule.max_draws))
    return pool
