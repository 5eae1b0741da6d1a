"""Spaces small enough that every probability and expected gradient is exact."""

from itertools import product

import torch

from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.network import Architecture
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.vocabulary import Vocabulary

BITS = Vocabulary("01")
SMALL = Architecture(hidden=12, embedding=6)


def every_sequence(symbols, longest, shortest=0):
    lengths = range(shortest, longest + 1)
    return Batch.of([row for n in lengths for row in product(range(symbols), repeat=n)])


def random_network(symbols=2, longest=6, seed=0, architecture=SMALL, kind=Lstm):
    """Far from uniform, and with most of its mass on long sequences."""
    network = kind(symbols, longest, architecture, seed).scale_output(3.0)
    network.output.bias.data[0] -= 1.5
    return network


def exact_pool(energy, space):
    """Every sequence once, as if drawn uniformly, which makes each estimate exact."""
    uniform = torch.full((len(space),), 1 / len(space), dtype=torch.float64).log()
    return Pool(space, energy(space).double(), uniform, len(space))


def shares(samples, space):
    place = {tuple(row): n for n, row in enumerate(space.rows())}
    found = torch.tensor([place[tuple(row)] for row in samples.rows()])
    return torch.bincount(found, minlength=len(space)).double() / len(samples)


def total_variation(first, second):
    return float((first - second).abs().sum() / 2)


def kl(first, second):
    return float((torch.xlogy(first, first) - torch.xlogy(first, second)).sum())


def gradient(value, network):
    parts = torch.autograd.grad(value, list(network.parameters()), retain_graph=True)
    return torch.cat([part.flatten() for part in parts]).double()


def assert_same_gradient(actual, expected, tolerance=1e-4):
    assert expected.norm() > 1e-3
    assert (actual - expected).norm() < tolerance * expected.norm()
