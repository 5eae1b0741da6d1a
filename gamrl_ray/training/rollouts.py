"""The source of KL-regularised RL: groups of the policy's own samples, with their rewards.

The maximiser of E_π r - β KL(π‖prior) is p ∝ prior · exp(r/β). So any energy has a reward, which is
β times its tilt, and these algorithms descend KL(π‖p) where DPG descends KL(p‖π).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.models.model import Model, Scores
from gamrl_ray.options import option
from gamrl_ray.results.records import Point
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.training import Training


@dataclass(frozen=True)
class Rollouts(Algorithm):
    aims_at_target = True

    lr: float = option(5e-3, "learning rate")
    group_size: int = option(8, "samples for each prompt in an update", least=2, most=1024)
    epochs: int = option(1, "updates on each batch of rollouts", least=1, most=64)

    def positivity_needed_by(self) -> str:
        return type(self).__name__.lower()

    def set_up(self, training: Training) -> None:
        super().set_up(training)
        if training.problem.target.reward:
            # Its own rollouts give the objective for nothing, so it scores no validation sample.
            monitor = training.monitor
            monitor.first = monitor.problem = replace(monitor.problem, validation_sample=None)

    def draws_a_round(self, training: Training) -> int:
        return math.ceil(training.updates_this_round() / self.epochs)

    @torch.no_grad()
    def sample(self, training: Training) -> Minibatch:
        policy, problem = training.policy, training.problem
        groups = max(1, training.schedule.batch_size // self.group_size)
        if contexts := policy.contexts:
            choosing = training.state.context_generator
            chosen = contexts.index.new_tensor(
                choosing.choices(range(len(contexts.inputs)), k=groups)
            )
            context = replace(contexts, index=chosen.repeat_interleave(self.group_size))
            batch, log_policy = policy.sample_given(context, training.generator)
        else:
            batch, log_policy = policy.sample_scored(groups * self.group_size, training.generator)
        batch, target = batch.trimmed(), replace(problem.target, log_z_by_context=None)
        training.state.progress.energy_evaluations += len(batch)
        # Any reference gives the same optimum, so a prior that has no tokens yields to the start.
        prior = target.prior if isinstance(target.prior, Model) else problem.start
        prior_tokens, log_energy = prior.score(batch).tokens.T, target(batch)
        self.check_positive(log_energy.isfinite().all())
        reward = target.kl_coef * (log_energy - prior_tokens.double().sum(1))
        samples = Minibatch(
            batch, log_proposal=log_policy, log_source=log_policy, log_energy=log_energy
        )
        samples = replace(samples, reward=reward, kl_coef=target.kl_coef, prior_tokens=prior_tokens)
        return (
            replace(samples, proposal_tokens=policy.score(batch).tokens.T)
            if self.epochs > 1
            else samples
        )

    def weigh(self, training: Training, drawn: Minibatch) -> Iterable[Minibatch]:
        return [drawn] * min(
            self.epochs, training.schedule.max_updates - training.state.progress.step
        )

    def observe(self, samples: Minibatch, scores: Scores, state: Any) -> Point:
        penalised = samples.kl_coef * (samples.log_energy - samples.log_proposal)
        return {"penalised_reward": float(penalised.mean())}

    def by_group(self, values: Tensor) -> Tensor:
        """As `[group, sample]`."""
        return values.view(-1, self.group_size)


def drawn_tokens(samples: Minibatch, scores: Scores) -> Tensor:
    """log π of each token as it was when the samples were drawn, as `[step, sequence]`."""
    return samples.proposal_tokens.T if len(samples.proposal_tokens) else scores.tokens.detach()


def clipped_surrogate(
    samples: Minibatch, scores: Scores, advantages: Tensor, clip: float
) -> Tensor:
    """PPO's loss (Schulman et al. 2017): a token gains nothing by moving further than `clip`."""
    ratios = (scores.tokens - drawn_tokens(samples, scores)).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    return -(gains * scores.counted).sum(0).mean()
