"""A network's samples, scores and gradients on a GPU, checked against the CPU."""

import time

import torch

from gamrl_ray.models.devices import run_conditions
from gamrl_ray.models.network import Architecture
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.seeding import stream
from tests.support.enumeration import assert_same_gradient, gradient

PAPER = Architecture(hidden=200, layers=2, dropout=0.2, positional=False)
# Symbols, length, network, and how many sequences to time.
CASES = {
    "sample 200,000 × 30 bits, compact": (2, 30, Architecture(), 200_000),
    "sample 10,000 × 30 bits, 2 × 200 units": (2, 30, PAPER, 10_000),
    "sample 2,000 × 50 of 5,000 words": (5000, 50, Architecture(hidden=64), 2000),
}


def check(symbols, length, architecture, n, folder=None):
    """Returns the seconds that each device takes to sample."""
    on_cpu = Lstm(symbols, length + 10, architecture, 0).scale_output(3.0)
    on_cpu.position_bias.data[:length, 0], on_cpu.position_bias.data[length:, 0] = -20, 20
    on_gpu, seconds = on_cpu.copy().to("cuda"), {}
    with run_conditions():
        for network in (on_cpu, on_gpu):
            generator = stream(0, "test", network.device)
            network.sample(min(n, 1000), generator)
            started = time.perf_counter()
            batch, scores = network.sample_scored(n, generator)
            scores = scores.cpu()
            seconds[network.device.type] = time.perf_counter() - started
        batch, scores = batch[:64], scores[:64]
        for found in (on_gpu.log_prob(batch), on_gpu(batch), on_cpu.log_prob(batch.to("cpu"))):
            torch.testing.assert_close(found.detach().cpu().double(), scores, rtol=0, atol=1e-3)
        gradients = [
            gradient(each.make_trainable()(batch.to(each.device)).mean(), each).cpu()
            for each in (on_gpu, on_cpu)
        ]
        assert_same_gradient(*gradients, tolerance=1e-3)
    return seconds
