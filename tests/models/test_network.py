"""The contract of every network."""

import math
from dataclasses import replace

import pytest
import torch

from gamrl_ray.contracts.networks import NETWORK_CHECKS
from gamrl_ray.models import devices
from gamrl_ray.models.devices import CPU_BATCHING, GPU_BATCHING
from gamrl_ray.models.likelihood import fit_as_published, fit_to_convergence
from gamrl_ray.models.network import Architecture
from gamrl_ray.models.networks import NETWORKS, register_network, restore_network
from gamrl_ray.models.sampler import EvenMixture, cross_entropy
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle
from tests.support.enumeration import (
    BITS,
    SMALL,
    assert_same_gradient,
    every_sequence,
    gradient,
    random_network,
    shares,
    total_variation,
)

PAPER_LIKE = Architecture(hidden=10, layers=2, dropout=0.2, positional=False)
SHAPES = [(2, 7, SMALL), (3, 4, PAPER_LIKE), (40, 2, SMALL), (1, 5, SMALL)]


@pytest.fixture(params=NETWORKS)
def kind(request):
    return register_network(request.param)


@pytest.fixture(params=SHAPES, ids=["compact", "two layers", "many symbols", "one symbol"])
def world(request, kind):
    symbols, longest, architecture = request.param
    return random_network(symbols, longest, 0, architecture, kind), every_sequence(symbols, longest)


@pytest.mark.parametrize("check", NETWORK_CHECKS, ids=lambda check: check.__name__)
def test_the_contract(world, check):
    assert check(world[0])


def test_it_is_stored_by_kind_and_a_snapshot_shares_only_what_is_frozen(world, tmp_path):
    (network, space), bundle = world, Bundle()
    network.store(bundle, "policy")
    bundle.write(tmp_path / "model")
    restored = restore_network(Bundle.read(tmp_path / "model"), "policy", network.device)
    network.output.bias.requires_grad_(False)
    snapshot = network.copy()
    network.output.weight.data.zero_()
    assert torch.equal(restored.log_prob(space), snapshot.log_prob(space))
    assert snapshot.output.bias is network.output.bias


def test_padding_and_neighbours_change_nothing(kind):
    network, batch = random_network(kind=kind), BITS.encode(["01", "", "110101"])
    alone = torch.cat([network.log_prob(Batch.of([row])) for row in batch.rows()])
    assert torch.allclose(network.log_prob(batch.padded_to(20)), alone, atol=1e-5)


def test_a_sequence_past_the_cap_is_impossible():
    scores = random_network(longest=3).log_prob(BITS.encode(["0101", "010"]))
    assert scores[0] == -math.inf and scores[1] > -math.inf


def test_white_noise_is_uniform_over_lengths_and_symbols(kind):
    space = every_sequence(3, 4, shortest=2)
    scores = kind(3, 5, SMALL, 0).make_white_noise(2, 4).log_prob(space)
    assert torch.allclose(scores, -math.log(3) * (space.lengths.double() + 1), atol=1e-5)


def test_a_mixture_samples_what_it_scores(generator):
    space = every_sequence(2, 4)
    mixture = EvenMixture(random_network(longest=4), random_network(longest=4, seed=1))
    drawn = shares(mixture.sample(100_000, generator), space)
    assert total_variation(drawn, mixture.log_prob(space).exp()) < 0.01


def test_cross_entropy_counts_the_end_token():
    assert cross_entropy(torch.tensor([-3.0, -4.0]), BITS.encode(["01", "011"])) == 1


@pytest.mark.parametrize("fit", [fit_as_published, fit_to_convergence])
def test_maximum_likelihood_finds_the_source_and_leaves_the_start_alone(fit, kind, generator):
    source, start = random_network(longest=4), kind(2, 4, SMALL, 1)
    space, before = every_sequence(2, 4), start.output.weight.clone()
    fitted = fit(start, source.sample(4000, generator), source.sample(1000, generator), seed=0)
    assert total_variation(fitted.log_prob(space).exp(), source.log_prob(space).exp()) < 0.06
    assert torch.equal(start.output.weight, before)


@pytest.mark.parametrize("batching", [CPU_BATCHING, GPU_BATCHING], ids=["cpu", "gpu"])
@pytest.mark.parametrize("length", [0, 7, 8, 30, 40])
def test_each_devices_batching_samples_and_scores_alike(batching, length, kind, generator):
    network = kind(2, 40, SMALL, 0).make_white_noise(length, length)
    batch, scores = network.sample_scored(600, generator, batching)
    assert batch.lengths.tolist() == [length] * 600
    assert torch.allclose(scores, torch.tensor(-length * math.log(2)).double(), atol=1e-4)
    assert torch.allclose(network.log_prob(batch, batching), scores, atol=1e-4)


def test_an_update_in_parts_has_the_same_gradient(monkeypatch):
    network, space = random_network(), every_sequence(2, 6)
    whole = gradient(network(space).mean(), network)
    monkeypatch.setattr(devices, "CPU_BATCHING", replace(CPU_BATCHING, floats_an_update=10_000))
    assert_same_gradient(gradient(network(space).mean(), network), whole)
