"""A mode that no sample of white noise comes near."""

import math

import pytest
import torch

from gamrl_ray import Batch, EnergyTask, train
from tests.support.enumeration import BITS

LENGTH, BIASES = 30, torch.tensor([[0.6], [0.01]], dtype=torch.float64)


def two_coins(batch):
    """Half of p is Bernoulli(0.6) and half Bernoulli(0.01), so log Z is 0."""
    ones = (batch.tokens == 1).sum(1)
    by_coin = ones * BIASES.log() + (LENGTH - ones) * (-BIASES).log1p()
    return by_coin.logsumexp(0) - math.log(2)


def test_it_is_found_and_learned(generator):
    run = train(EnergyTask(BITS, two_coins, LENGTH, LENGTH, max_updates=400))
    uniform = torch.rand(2, 2000, LENGTH, generator=generator)
    exact = Batch((uniform < BIASES[:, None]).flatten(0, 1).long())
    true_kl = float((two_coins(exact) - torch.tensor(run.score(BITS.decode(exact)))).mean())
    assert abs(run.metrics["log_z"]) < 0.05 and true_kl < 0.1
    assert run.metrics["kl"] == pytest.approx(true_kl, abs=0.02)
