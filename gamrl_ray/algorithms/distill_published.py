"""The authors' distillation: a fresh network, trained like the prior on D plus accepted samples."""

import math
from dataclasses import dataclass

from gamrl_ray.algorithms.distill import Distill
from gamrl_ray.errors import require
from gamrl_ray.models.likelihood import fit_as_published
from gamrl_ray.models.network import Network
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.training.problem import Traits
from gamrl_ray.training.training import Training


@dataclass(frozen=True)
class DistillAsPublished(Distill):
    policies = ("copy",)

    def check(self, traits: Traits) -> None:
        super().check(traits)
        require(traits.fitted_to_data, "the paper preset's distill trains on D, so it needs a GAM")

    def train(self, training: Training) -> None:
        problem, policy, progress = training.problem, training.policy, training.state.progress
        assert problem.refit is not None and problem.validation is not None
        assert isinstance(policy, Network)
        training.publish()
        while not self.has_enough(samples := self.sample(training)):
            continue
        data = Batch.concat([problem.refit.data, samples])
        shape = policy.symbols, policy.max_length, policy.architecture
        fresh = type(policy)(*shape, training.seed + 1).to(policy.device)

        def publish_epoch(best: Network) -> None:
            training.average.load_state_dict(best.state_dict())
            progress.updates += math.ceil(len(data) / 500)
            training.publish()

        fit_as_published(fresh, data, problem.validation, training.seed, self.lr, publish_epoch)
        progress.converged = True
