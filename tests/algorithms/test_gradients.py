"""Each loss, summed over every sequence by its chance of a draw, has the gradient it claims."""

from dataclasses import replace

import pytest
import torch

from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.algorithms.f_dpg import FDpg
from gamrl_ray.energy.target import Target
from gamrl_ray.models.model import pick
from gamrl_ray.training import loop
from gamrl_ray.training.loss import LossState, Minibatch
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.training import Training
from tests.support.enumeration import (
    assert_same_gradient,
    every_sequence,
    exact_pool,
    gradient,
    random_network,
)

SPACE = every_sequence(2, 5)
POLICY, PROPOSAL, TARGET, CRITIC = (random_network(longest=5, seed=seed) for seed in range(4))
LOG_P, LOG_Q = TARGET.log_prob(SPACE), PROPOSAL.log_prob(SPACE)
LOG_PI = POLICY(SPACE).double()
P, PI, SOURCE = LOG_P.exp(), LOG_PI.exp(), (LOG_P.exp() + LOG_Q.exp()) / 2
SAMPLES = Minibatch(SPACE, LOG_P, LOG_Q, SOURCE.log(), LOG_P, proposal=PROPOSAL)
MIDDLE, CE = ((P + PI) / 2).log(), -P @ LOG_PI
DIVERGENCES = {
    "forward_kl": P @ (LOG_P - LOG_PI),
    "reverse_kl": PI @ (LOG_PI - LOG_P),
    "total_variation": (PI - P).abs().sum() / 2,
    "jensen_shannon": P @ (LOG_P - MIDDLE) + PI @ (LOG_PI - MIDDLE),
}


def expected_gradient(algorithm, state, samples=SAMPLES):
    rows = (samples[row] for row in torch.arange(len(SPACE))[:, None])
    losses = torch.stack([algorithm.loss(x, POLICY.score(x.batch), state) for x in rows])
    return gradient(SOURCE @ losses.double(), POLICY)


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        *((name, CE) for name in ("distill", "dpg_off", "dpg_on", "dpg_baseline")),
        ("reinforce", -(PI @ P) / (PI @ P).detach()),
        ("f_dpg", DIVERGENCES["jensen_shannon"]),
        ("trajectory_balance", SOURCE @ (LOG_PI - LOG_P).square()),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_real_update_descends_its_objective(name, objective):
    """With the algorithm's own source, and a Z that is not 1."""

    def energy(batch):
        return TARGET.log_prob(batch) + 3

    bound = float((LOG_P + 3 - LOG_Q).max())
    problem = Problem(
        Target(PROPOSAL, energy=energy, given_bound=bound), POLICY, exact_pool(energy, SPACE)
    )
    schedule = Schedule(1, batch_size=40_000, target_ess=100_000, max_draws=400_000)
    training, found = Training(problem, schedule, 0.1, 0), []
    training.descend = lambda loss: found.append(gradient(loss, training.policy))
    ALGORITHMS[name].set_up(training)
    loop.train(ALGORITHMS[name], training, until=lambda: True)
    assert_same_gradient(found[0], gradient(objective, POLICY), tolerance=0.05)


def test_the_baseline_keeps_the_mean_and_is_silent_at_the_optimum():
    algorithm = ALGORITHMS["dpg_baseline"]
    assert_same_gradient(expected_gradient(algorithm, None), gradient(CE, POLICY))
    loss = algorithm.loss(SAMPLES, TARGET.score(SPACE), None)
    assert gradient(loss, TARGET).norm() < 1e-4


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("baseline", [0, 2.5])
def test_f_dpg_descends_its_divergence(divergence, baseline):
    found = expected_gradient(
        FDpg(divergence=divergence), LossState(baseline=torch.tensor(baseline))
    )
    assert_same_gradient(found, gradient(DIVERGENCES[divergence], POLICY))


def test_f_dpgs_baseline_is_the_mean_reward_of_earlier_batches():
    algorithm = FDpg(divergence="reverse_kl")
    state, even = algorithm.initial_state(POLICY), replace(SAMPLES, log_source=0 * LOG_P)
    for expected in (0, -DIVERGENCES["reverse_kl"].item() - 1):
        algorithm.observe(even, POLICY.score(SPACE), state)
        assert state.baseline.item() == pytest.approx(expected, abs=1e-4)
    loss = algorithm.loss(even, POLICY.score(SPACE), state)
    assert loss.item() == pytest.approx(
        (PI * (LOG_PI - LOG_P + 1 + expected) * LOG_PI).mean().item(), rel=1e-3
    )


def test_on_policy_weights_average_to_one_over_many_batches():
    algorithm, samples = ALGORITHMS["reinforce"], replace(SAMPLES, log_energy=0 * LOG_P + 5)
    state, scores = algorithm.initial_state(POLICY), POLICY.score(SPACE)
    for _ in range(10):
        algorithm.observe(samples, scores, state)
    assert algorithm.loss(samples, scores, state).item() == pytest.approx(-LOG_PI.mean().item())


def test_the_critics_gradient_is_that_of_its_poisson_loss():
    algorithm, state = ALGORITHMS["dpg_actor_critic"], LossState(critic=CRITIC)
    rows = (SAMPLES[row] for row in torch.arange(len(SPACE))[:, None])
    found = SOURCE @ torch.stack([algorithm.loss(x, POLICY.score(x.batch), state) for x in rows])
    inputs, targets, counted = SPACE.teacher_forcing()
    log_value = pick(CRITIC.logits(inputs), targets)
    poisson = (counted * (LOG_Q.exp() * log_value.exp() - P * log_value)).sum()
    assert_same_gradient(gradient(found, CRITIC), gradient(poisson, CRITIC))


def test_the_actor_has_dpgs_gradient_whatever_the_critic_says():
    found = expected_gradient(ALGORITHMS["dpg_actor_critic"], LossState(critic=CRITIC))
    assert_same_gradient(found, gradient(CE, POLICY))


def test_trajectory_balance_is_zero_only_at_the_target_and_its_z():
    def loss(log_z):
        samples, state = (
            replace(SAMPLES, log_target=LOG_P + 3),
            LossState(log_z=torch.tensor(log_z)),
        )
        return ALGORITHMS["trajectory_balance"].loss(samples, TARGET.score(SPACE), state).item()

    assert (loss(3.0), loss(1.0)) == pytest.approx((0, 4), abs=1e-4)
