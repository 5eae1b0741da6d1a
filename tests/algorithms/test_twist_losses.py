"""The two losses of twists have the gradients that they claim, and twists reach p."""

from dataclasses import replace

import pytest
import torch

from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.algorithms.log_variance import LogVariance
from gamrl_ray.energy.target import Target
from gamrl_ray.energy.twisting import twisted_start
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.training import Training
from tests.support.enumeration import (
    assert_same_gradient,
    exact_pool,
    gradient,
    kl,
    random_network,
)
from tests.support.twists import ENERGY, PRIOR, SPACE, random_twist

LOG_P = ENERGY(SPACE).log_softmax(0)


def test_log_variance_is_the_variance_of_the_gaps_up_to_its_knee():
    policy, samples = random_twist(), Minibatch(SPACE, LOG_P + 7)
    gaps = policy(SPACE) - LOG_P
    found = LogVariance(knee=100).loss(samples, policy.score(SPACE), None)
    assert_same_gradient(gradient(found, policy), gradient(gaps.var(correction=0), policy))
    linear = LogVariance(knee=1e-4).loss(samples, policy.score(SPACE), None)
    assert linear.item() == pytest.approx(2e-4 * (gaps - gaps.mean()).abs().mean().item(), rel=1e-3)


def test_contrastive_twist_descends_the_kl_of_each_length_of_prefix():
    policy, proposal = random_twist(), random_network(longest=5, seed=3)
    scores, rows, objective = policy.score(SPACE), SPACE.rows(), 0
    for step in range(6):
        prefixes = [(*row, None)[: step + 1] for row in rows]
        firsts = [prefixes.index(each) for each in dict.fromkeys(prefixes)]
        members = torch.tensor([[x == prefixes[first] for x in prefixes] for first in firsts])
        twisted = (scores.prior_prefixes + scores.twists)[step, firsts].double()
        objective -= (members.double() @ LOG_P.exp()) @ twisted.log_softmax(0) / 6
    # Each sequence once: a minibatch that follows the uniform distribution exactly.
    samples = Minibatch(SPACE, LOG_P, proposal.log_prob(SPACE), 0 * LOG_P, proposal=proposal)
    found = ALGORITHMS["contrastive_twist"].loss(samples, policy.score(SPACE), None)
    assert_same_gradient(gradient(found, policy), gradient(objective, policy))


def test_a_prefixs_twist_is_what_the_policy_multiplies_the_prior_by():
    policy = random_twist()
    scores = policy.score(SPACE)
    torch.testing.assert_close(scores.prior_prefixes[-1], PRIOR(SPACE), atol=1e-5, rtol=0)
    first = (scores.prior_prefixes + scores.twists)[0, :3]  # of the end, 0 and 1
    torch.testing.assert_close(first.log_softmax(0), scores.tokens[0, :3], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["dpg_baseline", "log_variance", "contrastive_twist"])
def test_a_twist_reaches_p_with_no_automaton_and_leaves_the_prior_alone(name):
    algorithm = replace(ALGORITHMS[name], lr=1e-2)
    start = twisted_start(PRIOR, (), 0)[0]
    problem = Problem(Target(PRIOR, energy=ENERGY), start, exact_pool(ENERGY, SPACE))
    training = Training(problem, Schedule(300, 50, 128, linear_decay=True), algorithm.lr, 0)
    algorithm.run(training)
    assert kl(LOG_P.exp(), training.average.log_prob(SPACE).exp()) < 2e-3
    assert torch.equal(training.average.prior.log_prob(SPACE), PRIOR.log_prob(SPACE))
