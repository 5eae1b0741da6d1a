"""Spaces small enough that every probability and expected gradient is exact."""

import torch

from gamrl_ray.contracts.enumeration import shares, total_variation
from gamrl_ray.contracts.networks import SMALL, small_network
from gamrl_ray.inference import enumeration
from gamrl_ray.inference.enumeration import exact_pool
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.vocabulary import Vocabulary

__all__ = ["SMALL", "exact_pool", "shares", "total_variation"]
BITS = Vocabulary("01")


def every_sequence(*shape, **named):
    return Batch(enumeration.every_sequence(*shape, **named).tokens)


def random_network(symbols=2, longest=6, seed=0, architecture=SMALL, kind=Lstm):
    return small_network(kind, symbols, longest, seed, architecture)


def kl(first, second):
    return float((torch.xlogy(first, first) - torch.xlogy(first, second)).sum())


def gradient(value, network):
    parts = torch.autograd.grad(
        value, [x for x in network.parameters() if x.requires_grad], retain_graph=True
    )
    return torch.cat([part.flatten() for part in parts]).double()


def assert_same_gradient(actual, expected, tolerance=1e-4):
    assert expected.norm() > 1e-3
    assert (actual - expected).norm() < tolerance * expected.norm()
