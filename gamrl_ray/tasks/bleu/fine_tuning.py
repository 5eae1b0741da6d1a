"""The loop that the fine-tuning algorithms share."""

import random
from dataclasses import replace

import torch
from torch import Tensor, nn

from gamrl_ray.models.descent import Descent
from gamrl_ray.records import Point
from gamrl_ray.seeding import global_stream, stream
from gamrl_ray.tasks.bleu.algorithms import (
    ConditionalDpg,
    Reinforce,
    ReinforceValue,
    Rollout,
    entropy_surrogate,
)
from gamrl_ray.tasks.bleu.conditional_gam import Tilt
from gamrl_ray.tasks.bleu.corpus import Pair
from gamrl_ray.tasks.bleu.scores import Bleu
from gamrl_ray.tasks.bleu.translation import TextModel

SOURCES, SAMPLES = 8, 8
# V starts from nothing, while the policy starts close to where it should end.
VALUE_SPEED = 10.0


class FineTuning:
    def __init__(
        self,
        prior: TextModel,
        tilt: Tilt,
        pairs: list[Pair],
        algorithm: Reinforce,
        bleu: Bleu,
        seed: int,
    ) -> None:
        self.bleu = bleu
        self.prior, self.tilt, self.pairs, self.algorithm = prior, tilt, pairs, algorithm
        self.policy = replace(prior, network=prior.network.copy().make_trainable())
        network = self.policy.network
        with global_stream(seed, "value"):
            layers = nn.Linear(network.hidden, 64), nn.Tanh(), nn.Linear(64, 1), nn.Sigmoid()
            self.value = nn.Sequential(*layers).to(network.device)
        self.descent = Descent(network.parameters(), algorithm.lr, clip=5.0, memory=0.999)
        self.descent.include(self.value.parameters(), VALUE_SPEED)
        self.generator = stream(seed, "training", network.device)
        self.coins = random.Random(f"training {seed}")

    def roll_out(
        self, pairs: list[Pair], generator: torch.Generator
    ) -> tuple[Rollout, Tensor, Tensor, Tensor]:
        """A rollout, and with gradients: log π, V(x) and the entropy's surrogate."""
        network, shape = self.policy.network, (len(pairs), SAMPLES)
        sources = [source for source, _ in pairs]
        once = self.policy.encode(sources)
        context, value = once.repeated(SAMPLES), self.value(once.summary).expand(shape)
        outputs = network.generate(context, generator)
        texts = self.policy.subwords.decode(outputs)
        repeated = [pair for pair in pairs for _ in range(SAMPLES)]
        steps = network.steps(context, outputs, with_entropy=self.algorithm.entropy_bonus > 0)
        log_policy = steps[0].sum(1).view(shape)
        rewards = [
            self.bleu.sentence(text, y) for text, (_, y) in zip(texts, repeated, strict=True)
        ]
        rollout = Rollout(value.new_tensor(rewards).view(shape), value.detach())
        if isinstance(self.algorithm, ConditionalDpg):
            with torch.no_grad():
                log_prior = self.prior.network.log_prob(
                    self.prior.encode(sources).repeated(SAMPLES), outputs
                )
                tilt = torch.tensor(self.tilt(texts, [x for x, _ in repeated]), device=value.device)
                rollout = replace(rollout, log_weights=(log_prior + tilt).view(shape) - log_policy)
        return rollout, log_policy, value, entropy_surrogate(*steps)

    def update(self, progress: float) -> Point:
        """One step, at a learning rate that falls to 0 as `progress` goes from 0 to 1."""
        pairs = self.coins.choices(self.pairs, k=SOURCES)
        rollout, log_policy, value, entropy = self.roll_out(pairs, self.generator)
        gain = (self.algorithm.weights(rollout) * log_policy).mean()
        loss = -gain - self.algorithm.entropy_bonus * entropy.mean()
        point = {"reward": float(rollout.reward.mean())}
        if isinstance(self.algorithm, ReinforceValue):
            error = (value - rollout.reward).square().mean()
            loss = loss + self.algorithm.value_weight * error
            point["value_error"] = error.item()
        self.descent.lr = self.algorithm.lr * min(1.0, 2 * (1 - progress))
        self.descent.step(loss)
        self.descent.check_finite()
        return point

    def gradient_variance(self, batches: int, generator: torch.Generator) -> Point:
        """The variance of an update's policy gradient, summed over parameters.

        Measured for this algorithm and, on the same samples, for REINFORCE with no baseline.
        """
        parameters = list(self.policy.network.parameters())
        estimators = {"gradient_variance": self.algorithm, "gradient_variance_plain": Reinforce()}
        gradients: dict[str, list[Tensor]] = {name: [] for name in estimators}
        coins = random.Random(generator.initial_seed())
        for _ in range(batches):
            rollout, log_policy, _, _ = self.roll_out(
                coins.choices(self.pairs, k=SOURCES), generator
            )
            for name, estimator in estimators.items():
                gain = (estimator.weights(rollout) * log_policy).mean()
                parts = torch.autograd.grad(gain, parameters, retain_graph=True)
                gradients[name].append(torch.cat([part.flatten() for part in parts]))
        return {name: float(torch.stack(each).var(0).sum()) for name, each in gradients.items()}
