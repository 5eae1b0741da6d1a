"""The authors' distillation: a fresh network, trained like the prior on D plus accepted samples."""

import math
from dataclasses import dataclass

from gamrl_ray.algorithms.distill import Distill
from gamrl_ray.algorithms.problem import Traits
from gamrl_ray.algorithms.training import Training
from gamrl_ray.errors import require
from gamrl_ray.models.likelihood import fit_as_published
from gamrl_ray.models.network import Network
from gamrl_ray.sequences.batch import Batch


@dataclass(frozen=True)
class DistillAsPublished(Distill):
    def check(self, traits: Traits) -> None:
        super().check(traits)
        require(traits.fitted_to_data, "the paper preset's distill trains on D, so it needs a GAM")

    def train(self, training: Training) -> None:
        problem, policy = training.problem, training.policy
        assert problem.data is not None and problem.validation is not None
        training.publish()
        samples = self.topped_up(training, None)
        while len(samples) < self.kept_samples:
            samples = self.topped_up(training, samples)
        data = Batch.concat([problem.data, samples])
        fresh = Network(policy.symbols, policy.max_length, policy.architecture, training.seed + 1)

        def publish_epoch(best: Network) -> None:
            training.adopt(best, updates=math.ceil(len(data) / 500))
            training.publish()

        start = fresh.to(policy.device)
        fit_as_published(start, data, problem.validation, training.seed, self.lr, publish_epoch)
