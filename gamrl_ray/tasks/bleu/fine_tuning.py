"""Fine-tuning as a problem for the shared loop, and its curves."""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor

from gamrl_ray.algorithms.conditional import Reinforce
from gamrl_ray.energy.target import Target
from gamrl_ray.features.feature import on_device_of
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.tasks.bleu.corpus import Pair
from gamrl_ray.tasks.bleu.scores import Bleu
from gamrl_ray.tasks.bleu.translation import TextModel
from gamrl_ray.training.loss import policy_gradient
from gamrl_ray.training.monitor import Monitor
from gamrl_ray.training.problem import Problem, Rewards
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.state import TrainState

SOURCES, SAMPLES, REPORTS = 8, 8, 10


def pose(prior: TextModel, target: Target, pairs: list[Pair], bleu: Bleu) -> Problem:
    def contexts(generator: random.Random) -> Context:
        return prior.context(generator.choices(pairs, k=SOURCES), SAMPLES)

    def reward(batch: Batch) -> Tensor:
        assert batch.context is not None
        references = batch.context.by_sequence(batch.context.references)
        scores = map(bleu.sentence, prior.subwords.decode(batch), references)
        return on_device_of(batch, list(scores)).float()

    return Problem(target, prior.network, None, rewards=Rewards(contexts, reward))


def schedule_of(updates: int) -> Schedule:
    """No averaging, and a learning rate that falls to 0 over the second half."""
    return Schedule(
        updates,
        math.ceil(updates / REPORTS),
        averaged_updates=1,
        linear_decay=True,
        decaying_share=0.5,
        adam_memory=0.999,
    )


class Curves(Monitor):
    def __init__(
        self,
        problem: Problem,
        report: Callable[[Point], None],
        algorithm: Reinforce,
        validate: Callable[[TrainState], Point],
    ) -> None:
        super().__init__(problem, report)
        self.algorithm, self.validate = algorithm, validate

    def summary(self, state: TrainState) -> Point:
        return self.point | {"updates": state.progress.updates, "train_seconds": self.tick(state)}

    def publish(self, state: TrainState, observed: Point) -> None:
        if state.progress.step:
            state.optimiser.check_finite()
            self.point = observed | self.validate(state)
            variances = self.gradient_variance(state, 4, state.curve_generator)
            self.extend_curve({"step": state.progress.step} | self.point | variances)

    def gradient_variance(
        self, state: TrainState, batches: int, generator: torch.Generator
    ) -> Point:
        """The variance of an update's policy gradient, summed over parameters.

        Measured for this algorithm and, on the same samples, for REINFORCE with no baseline.
        """
        estimators = {"gradient_variance": self.algorithm, "gradient_variance_plain": Reinforce()}
        gradients: dict[str, list[Tensor]] = {name: [] for name in estimators}
        policy, choosing = state.policy, random.Random(generator.initial_seed())
        for _ in range(batches):
            samples = self.algorithm.roll_out(self.problem, policy, choosing, generator)
            scores = policy.score(samples.batch)
            for name, estimator in estimators.items():
                loss = policy_gradient(
                    estimator.weights(samples, scores, state.loss), scores.sequences
                )
                parts = torch.autograd.grad(loss, policy.trainable_parameters(), retain_graph=True)
                gradients[name].append(torch.cat([part.flatten() for part in parts]))
        return {name: float(torch.stack(each).var(0).sum()) for name, each in gradients.items()}
