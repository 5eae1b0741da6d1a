"""Training a network on data by maximum likelihood."""

import math
from collections.abc import Callable, Iterator
from itertools import count, islice

import torch

from gamrl_ray.models.network import Architecture, Network
from gamrl_ray.models.optimiser import Optimiser
from gamrl_ray.models.sampler import Sampler, cross_entropy
from gamrl_ray.seeding import global_stream, stream
from gamrl_ray.sequences.batch import Batch

CLIP = 0.25


def _updates(
    network: Network, optimiser: Optimiser, data: Batch, batch_size: int, seed: int
) -> Iterator[int]:
    """Pass over the data in shuffled epochs for ever, giving the count after each update."""
    generator, counter = stream(seed, "epochs"), count(1)
    network.train()
    while True:
        for rows in (
            torch.randperm(len(data), generator=generator).to(data.device).split(batch_size)
        ):
            batch = data[rows].trimmed()
            optimiser.step(-network(batch).sum() / (batch.lengths.sum() + len(batch)))
            yield next(counter)


class _BestCheckpoint:
    def __init__(self, network: Network, validation: Batch) -> None:
        self.training, self.validation = network, validation
        self.network, self.loss, self.checks_since = network, math.inf, 0
        self.check()

    def check(self) -> None:
        loss = cross_entropy(self.training.log_prob(self.validation), self.validation)
        self.checks_since += 1
        if loss < self.loss:
            self.network, self.loss, self.checks_since = self.training.copy().eval(), loss, 0


def fit_as_published(
    start: Network,
    data: Batch,
    validation: Batch,
    seed: int,
    lr: float = 1e-3,
    after_epoch: Callable[[Network], None] = lambda best: None,
    max_epochs: int = 99,
) -> Network:
    """The authors' schedule: Adam 1e-3, batches of 500, and a patience of 8 epochs."""
    network = start.copy()
    updates = _updates(
        network, Optimiser(network.parameters(), lr, CLIP, memory=0.999), data, 500, seed
    )
    best = _BestCheckpoint(network, validation)
    with global_stream(seed, "dropout"):
        for _ in range(max_epochs):
            list(islice(updates, math.ceil(len(data) / 500)))
            best.check()
            after_epoch(best.network)
            if best.checks_since == 8:
                break
    return best.network


def fit_to_convergence(
    start: Network, data: Batch, validation: Batch, seed: int, max_updates: int = 6000
) -> Network:
    """Small batches, and a learning rate that falls each time validation CE stalls."""
    network = start.copy()
    optimiser = Optimiser(network.parameters(), 5e-3, CLIP)
    updates = _updates(network, optimiser, data, 64, seed)
    best = _BestCheckpoint(network, validation)
    between_checks = min(max(math.ceil(len(data) / 64), 5), 60)
    # Validation CE can sit on a plateau for a long time before a pattern is found.
    patience, stalled, decays = max(4, 120 // between_checks), 0, 0
    with global_stream(seed, "dropout"):
        for _ in range(math.ceil(max_updates / between_checks)):
            before = best.loss
            list(islice(updates, between_checks))
            best.check()
            stalled = 0 if best.loss < before * (1 - 2e-4) else stalled + 1
            if stalled == patience:
                stalled, decays = 0, decays + 1
                if decays == 3:
                    break
                network.load_state_dict(best.network.state_dict())
                optimiser.lr /= 4
    return best.network


def fit_regularised(
    kind: type[Network],
    symbols: int,
    max_length: int,
    hidden: int,
    data: Batch,
    validation: Batch,
    seed: int,
) -> Network:
    """Our best recipe for little data."""
    network = kind(symbols, max_length, Architecture(hidden, dropout=0.25), seed).to(data.device)
    network.start_from_lengths(data.lengths).scale_output(0.1).start_without_positions()
    return fit_to_convergence(network, data, validation, seed)


def fit_to_sampler(
    network: Network, sampler: Sampler, seed: int, generator: torch.Generator
) -> Network:
    """A rough imitation, for a policy to start from."""
    data, validation = sampler.sample(20_000, generator), sampler.sample(1000, generator)
    network.start_from_lengths(data.lengths).scale_output(0.1)
    return fit_to_convergence(network, data, validation, seed, max_updates=1000)


def checkpoints(start: Network, data: Batch, seed: int) -> Iterator[tuple[int, Network]]:
    """The network after 0, 8, 16, ... 1,024 updates."""
    network = start.copy()
    yield 0, start
    for update in _updates(network, Optimiser(network.parameters(), 5e-3, CLIP), data, 64, seed):
        if update >= 8 and update.bit_count() == 1:
            yield update, network.copy().eval()
        if update == 1024:
            return
