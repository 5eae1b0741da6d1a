"""A small prior, a tilt of it, and twisted policies for that."""

from functools import cache

import torch

from gamrl_ray.energy.target import Target, Term
from gamrl_ray.energy.twisting import twisted_start
from gamrl_ray.features.specs import parse_feature
from tests.support.enumeration import BITS, every_sequence, random_network

PRIOR, SPACE = random_network(longest=5), every_sequence(2, 5)


def tilted(prior, weights, required=()):
    """The energy, and its terms."""
    terms = [Term(spec, parse_feature(spec, BITS), weight) for spec, weight in weights.items()]
    rules = [Term(spec, parse_feature(spec, BITS), None) for spec in required]
    return Target(prior, (*terms, *rules)), terms + rules


ENERGY, TERMS = tilted(PRIOR, {"contains:101": 3.0, "count:0": -0.4})


@cache
def random_twist(terms=()):
    """With a head that is far from 0."""
    policy = twisted_start(PRIOR, terms, 0)[0]
    generator = torch.Generator().manual_seed(0)
    for each in policy.trainable_parameters():
        each.data.add_(0.15 * torch.randn(each.shape, generator=generator))
    return policy
