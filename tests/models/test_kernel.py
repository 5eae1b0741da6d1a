"""The CPU kernel against PyTorch, on random shapes."""

import random
from dataclasses import replace

import pytest
import torch

from gamrl_ray.energy.target import Term
from gamrl_ray.energy.twisting import twisted_start
from gamrl_ray.features.specs import parse_feature
from gamrl_ray.models import devices
from gamrl_ray.models.devices import CPU_BATCHING, GPU_BATCHING
from gamrl_ray.models.kernel.walk import KernelWalker
from gamrl_ray.models.network import Architecture
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.sequences.batch import Batch
from tests.support.enumeration import BITS, every_sequence, random_network, shares, total_variation
from tests.support.lm_space import shaken

PYTORCH = replace(CPU_BATCHING, uses_kernel=False)


def values_and_gradients(network, batch):
    scores = network(batch)
    loss = scores @ torch.linspace(-1, 2, len(batch))
    return scores, *torch.autograd.grad(loss, network.trainable_parameters())


@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients_are_pytorchs(seed, monkeypatch, generator):
    pick = random.Random(seed).randint
    shape = Architecture(
        pick(1, 40), pick(1, 3) if seed % 2 else 1, pick(1, 20), positional=bool(seed % 3)
    )
    symbols, length = pick(1, 25), pick(1, 80)
    network = shaken(Lstm(symbols, length, shape, seed).make_white_noise(0, length))
    assert isinstance(network.walker(CPU_BATCHING), KernelWalker)
    batch, drawn = network.sample_scored(pick(16, 100), generator)
    ours = values_and_gradients(network, batch)
    assert torch.equal(network.log_prob(batch), drawn)
    monkeypatch.setattr(devices, "CPU_BATCHING", PYTORCH)
    theirs = values_and_gradients(network, batch)
    assert torch.allclose(drawn.float(), theirs[0], rtol=2e-6, atol=1e-5)
    for own, other in zip(ours, theirs, strict=True):
        assert (own - other).norm() <= 2e-5 * other.norm() + 1e-6


def test_dropout_drops_the_inputs_as_pytorch_does(monkeypatch):
    network, batch = Lstm(2, 5, Architecture(dropout=0.5), 0).train(), every_sequence(2, 5)
    inputs, found = batch.teacher_forcing()[0], []
    for batching in (CPU_BATCHING, PYTORCH):
        monkeypatch.setattr(devices, "CPU_BATCHING", batching)
        torch.manual_seed(0)
        found.append(network.features(inputs))
    assert torch.allclose(*found, atol=1e-6)
    assert not torch.allclose(found[0], network.eval().features(inputs), atol=0.01)


def twisted(specs):
    terms = [Term(spec, parse_feature(spec, BITS)) for spec in specs]
    return shaken(twisted_start(random_network(longest=6), terms, 0)[0])


@pytest.mark.parametrize("batching", [CPU_BATCHING, GPU_BATCHING], ids=["kernel", "gpu"])
@pytest.mark.parametrize("specs", [None, [], ["contains:101"], ["contains:11", "fraction:1"]])
def test_samples_follow_the_probabilities_that_pytorch_gives(specs, batching, generator):
    model = random_network(longest=6) if specs is None else twisted(specs)
    space = every_sequence(2, 6)
    exact = model.log_prob(space, PYTORCH)
    assert torch.allclose(model.log_prob(space, batching), exact, atol=2e-5)
    batch, scores = model.sample_scored(60_000, generator, batching)
    assert total_variation(shares(batch, space), exact.exp()) < 0.02
    assert torch.allclose(scores, model.log_prob(batch, PYTORCH), atol=2e-5)


@pytest.mark.parametrize("batching", [CPU_BATCHING, PYTORCH])
def test_a_uniform_of_zero_draws_no_sequence_that_is_all_but_ruled_out(batching):
    def zero_first():
        return torch.Generator().manual_seed(1753191)

    assert 0 in torch.rand(16, generator=zero_first())
    network = random_network().make_white_noise(6, 6)
    assert network.sample_scored(64, zero_first(), batching)[0].lengths.min() == 6


def test_a_token_past_the_vocabulary_reads_no_memory():
    with pytest.raises(IndexError):
        random_network().log_prob(Batch.of([[0, 99]]))


@pytest.mark.parametrize("specs", [[], ["contains:101"], ["contains:11", "fraction:1"]])
def test_a_twists_values_and_gradients_are_pytorchs(specs, monkeypatch, generator):
    policy = twisted(specs)
    batch = policy.sample(70, generator)
    ours = values_and_gradients(policy, batch)
    monkeypatch.setattr(devices, "CPU_BATCHING", PYTORCH)
    for own, other in zip(ours, values_and_gradients(policy, batch), strict=True):
        assert (own - other).norm() <= 2e-5 * other.norm() + 1e-6
