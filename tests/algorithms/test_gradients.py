"""Each loss, summed over every sequence by its chance of a draw, has the gradient it claims."""

import math

import pytest
import torch

from gamrl_ray.algorithms.base import Minibatch
from gamrl_ray.algorithms.dpg_actor_critic import actor_critic_losses
from gamrl_ray.algorithms.dpg_baseline import baseline_losses
from gamrl_ray.algorithms.dpg_off import DpgOff
from gamrl_ray.algorithms.f_dpg import rewards
from gamrl_ray.algorithms.on_policy import DpgOn, Reinforce, weighted_loss
from gamrl_ray.algorithms.problem import Problem, Schedule
from gamrl_ray.algorithms.training import Training
from gamrl_ray.algorithms.trajectory_balance import balance_losses
from gamrl_ray.energy.pool import Pool
from tests.support.enumeration import (
    assert_same_gradient,
    every_sequence,
    gradient,
    random_network,
)

SPACE = every_sequence(2, 5)
POLICY, PROPOSAL, TARGET, CRITIC = (random_network(longest=5, seed=seed) for seed in range(4))
LOG_P, LOG_Q = TARGET.log_prob(SPACE), PROPOSAL.log_prob(SPACE)
LOG_PI = POLICY(SPACE).double()
P, PI = LOG_P.exp(), LOG_PI.exp()
SAMPLES = Minibatch(SPACE, LOG_P, LOG_Q)
SOURCE = (P + LOG_Q.exp()) / 2
MIDDLE = ((P + PI) / 2).log()
CE_GRADIENT = gradient(-P @ LOG_PI, POLICY)
DIVERGENCES = {
    "forward_kl": P @ (LOG_P - LOG_PI),
    "reverse_kl": PI @ (LOG_PI - LOG_P),
    "total_variation": (PI - P).abs().sum() / 2,
    "jensen_shannon": P @ (LOG_P - MIDDLE) + PI @ (LOG_PI - MIDDLE),
}


def test_dpg_off_descends_cross_entropy():
    schedule = Schedule(max_updates=1, batch_size=20_000)
    training = Training(Problem(TARGET.log_prob, PROPOSAL, POLICY, None), schedule, 0.1, 0)
    found = []
    training.descend = lambda loss: found.append(gradient(loss, training.policy))
    DpgOff().learn_from(training, training.sample(PROPOSAL, 400_000))
    assert_same_gradient(found[0], CE_GRADIENT, tolerance=0.03)


@pytest.mark.parametrize(
    ("algorithm", "objective"), [(DpgOn(), P @ LOG_PI), (Reinforce(), PI @ P)], ids=type
)
def test_on_policy_weights(algorithm, objective):
    log_weights = algorithm.log_weights(Pool(SPACE, LOG_P, LOG_PI.detach(), len(SPACE)))
    loss = weighted_loss(LOG_PI, log_weights + LOG_PI.detach() + math.log(len(SPACE)))
    assert_same_gradient(gradient(loss, POLICY), gradient(-objective, POLICY))


def test_the_baseline_keeps_the_mean_and_is_silent_at_the_optimum():
    assert_same_gradient(gradient(SOURCE @ baseline_losses(LOG_PI, SAMPLES), POLICY), CE_GRADIENT)
    assert not baseline_losses(LOG_P, SAMPLES).any()


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("baseline", [0, 2.5])
def test_f_dpg_descends_its_divergence(divergence, baseline):
    reward, weight = rewards(divergence, LOG_PI, SAMPLES)
    loss = -SOURCE @ (weight * (reward - baseline) * LOG_PI)
    assert_same_gradient(gradient(loss, POLICY), gradient(DIVERGENCES[divergence], POLICY))


def test_the_actor_has_dpgs_gradient_whatever_the_critic_says():
    actor, _ = actor_critic_losses(POLICY, CRITIC, PROPOSAL, SAMPLES)
    assert_same_gradient(gradient(SOURCE @ actor, POLICY), CE_GRADIENT)


def test_trajectory_balance_is_zero_only_at_the_target_and_its_z():
    assert balance_losses(LOG_P, torch.tensor(3.0), LOG_P + 3).max() < 1e-12
    assert balance_losses(LOG_P, torch.tensor(1.0), LOG_P + 3).mean() == pytest.approx(4)
