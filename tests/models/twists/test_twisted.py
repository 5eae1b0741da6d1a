"""The twisted policy and its start, against enumeration."""

import math

import pytest
import torch

from gamrl_ray.contracts.networks import samples_what_it_scores, scores_a_distribution
from gamrl_ray.energy.twisting import twisted_start
from gamrl_ray.models.network import Architecture
from gamrl_ray.models.networks import NETWORKS, register_network
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.models.twists.stored import restore_policy
from gamrl_ray.seeding import CPU
from gamrl_ray.storage import Bundle
from tests.support.enumeration import kl, random_network
from tests.support.twists import ENERGY, PRIOR, SPACE, TERMS, random_twist, tilted


@pytest.fixture(params=[(), tuple(TERMS)], ids=["a memory", "automata"])
def policy(request):
    return random_twist(request.param)


@pytest.mark.parametrize("check", [scores_a_distribution, samples_what_it_scores])
def test_the_contract(policy, check):
    assert check(policy)


def test_it_is_stored_whole_and_its_copies_share_the_prior(policy, tmp_path):
    policy.store(bundle := Bundle(), "policy")
    policy.prior.store(bundle, "policy_prior")
    bundle.write(tmp_path / "model")
    restored = restore_policy(Bundle.read(tmp_path / "model"), CPU)
    assert torch.equal(restored.log_prob(SPACE), policy.log_prob(SPACE))
    assert policy.copy().prior.output.weight is policy.prior.output.weight
    assert not policy.prior.trainable_parameters() and PRIOR.trainable_parameters()


@pytest.mark.parametrize("name", NETWORKS)
def test_without_automata_it_starts_as_its_prior(name):
    prior = random_network(longest=5, kind=register_network(name))
    policy = twisted_start(prior, (), 0)[0]
    torch.testing.assert_close(policy.log_prob(SPACE), prior.log_prob(SPACE), atol=1e-5, rtol=0)


def test_the_start_is_exact_where_the_prior_depends_on_the_position_alone():
    noise = Lstm(2, 5, Architecture(), 0).make_white_noise(2, 5)
    weights = {"count:11": 0.7, "ends:0": -1.0, "length": 0.3}
    energy, terms = tilted(noise, weights, ["contains:01"])
    found = twisted_start(noise, terms, 0)[0].log_prob(SPACE).exp()
    torch.testing.assert_close(found, energy(SPACE).softmax(0), atol=1e-5, rtol=0)


def test_the_start_is_near_p_under_any_prior():
    target, start = ENERGY(SPACE).softmax(0), twisted_start(PRIOR, TERMS, 0)[0]
    assert (
        kl(target, start.log_prob(SPACE).exp())
        < 0.01
        < 0.5
        < kl(target, PRIOR.log_prob(SPACE).exp())
    )


def test_a_requirement_holds_in_every_sample_whatever_the_head_says(generator):
    energy, terms = tilted(PRIOR, {}, ["contains:0110", "not:ends:1"])
    policy = random_twist(tuple(terms))
    assert energy(policy.sample(20_000, generator)).isfinite().all()
    assert torch.equal(policy.log_prob(SPACE) == -math.inf, energy(SPACE) == -math.inf)


def test_a_feature_without_an_automaton_is_left_to_the_memory():
    _, terms = tilted(PRIOR, {"ends:1": 1.0, r"regex:(0)\1": 1.0, "fraction:1": 1.0})
    policy, warnings = twisted_start(PRIOR, terms, 0)
    assert policy.table.automaton_states == 2 and policy.head.memory is not None
    assert [r"no automaton for regex:(0)\1" in warning for warning in warnings] == [True]
