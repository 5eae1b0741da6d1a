"""Cyclic distillation (Parshakova et al., CoNLL 2019).

Retrain the prior on D plus the accepted samples, refit λ on it, and repeat while the acceptance
rate improves. Each cycle moves the target, and the policy ends as a distillation of the last one.
"""

from dataclasses import dataclass

from gamrl_ray.algorithms.distill import Distill
from gamrl_ray.errors import require
from gamrl_ray.options import Choice, Space, option
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.training import loop
from gamrl_ray.training.problem import Traits
from gamrl_ray.training.rejection import acceptance_rate
from gamrl_ray.training.schedule import Stalls
from gamrl_ray.training.training import Training

# A smaller rise in the acceptance rate is within the noise of its estimate.
WORTHWHILE_GAIN = 1.05


@dataclass(frozen=True)
class DistillCyclic(Distill):
    policies = ("copy",)

    cycle_rounds: int = option(8, "rounds of training between refits of λ", least=1)

    def space(self) -> Space:
        return super().space() | {"cycle_rounds": Choice((4, 8, 16))}

    def check(self, traits: Traits) -> None:
        require(traits.fitted_to_data, "distill_cyclic needs a GAM that is fitted to data")
        super().check(traits)

    def train(self, training: Training) -> None:
        state = training.state
        while training.updates_this_round():
            problem = training.problem
            assert problem.refit is not None
            last_round = state.progress.rounds + self.cycle_rounds
            cycle = _WithData(kept_samples=self.kept_samples)
            loop.train(cycle, training, lambda: state.progress.rounds == last_round)  # noqa: B023
            training.publish()
            state.accepted, state.stalls, state.progress.converged = None, Stalls(), False
            refitted = problem.refit.on_prior(training.average.copy(), training.generator)
            gain = acceptance_rate(refitted) / acceptance_rate(problem)
            if gain < WORTHWHILE_GAIN or not training.updates_this_round():
                break
            training.problem = refitted
            training.monitor.retarget(refitted, state)
        super().train(training)


class _WithData(Distill):
    def sample(self, training: Training) -> Batch:
        assert training.problem.refit is not None
        return Batch.concat([training.problem.refit.data, super().sample(training)])
