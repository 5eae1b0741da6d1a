"""Training a network on data by maximum likelihood."""

import math
from collections.abc import Callable, Iterator
from itertools import count, islice

import torch

from gamrl_ray.models.fitting import Fitting
from gamrl_ray.models.network import Architecture, Network
from gamrl_ray.models.optimiser import Optimiser
from gamrl_ray.models.sampler import Sampler, cross_entropy
from gamrl_ray.seeding import global_stream, stream
from gamrl_ray.sequences.batch import Batch

CLIP = 0.25


def _minibatches(data: Batch, size: int, seed: int, done: int) -> Iterator[Batch]:
    """Shuffled epochs for ever, from after `done` updates."""
    generator = stream(seed, "epochs")
    epochs = (torch.randperm(len(data), generator=generator).to(data.device) for _ in count())
    every = (rows for order in epochs for rows in order.split(size))
    return (data[rows].trimmed() for rows in islice(every, done, None))


def _update(network: Network, optimiser: Optimiser, batch: Batch) -> None:
    optimiser.step(-network(batch).sum() / (batch.lengths.sum() + len(batch)))


def _checks(
    fit: Fitting[Network], data: Batch, validation: Batch, seed: int, size: int, updates: int
) -> Iterator[None]:
    """Each item takes `updates` more updates, and then a look at the validation data."""
    network, counters = fit.network, fit.counters
    network.train()
    for batch in _minibatches(data, size, seed, counters.updates):
        fit.pause()
        _update(network, fit.optimiser, batch)
        counters.updates += 1
        if counters.updates % updates == 0:
            fit.note(cross_entropy(network.log_prob(validation), validation))
            yield


def _fitting(start: Network, validation: Batch, lr: float, memory: float) -> Fitting[Network]:
    network = start.copy()
    fit = Fitting(network, Optimiser(network.parameters(), lr, CLIP, memory))
    if fit.counters.best_loss == math.inf:
        fit.note(cross_entropy(network.log_prob(validation), validation))
    return fit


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
    with global_stream(seed, "dropout"):
        fit, an_epoch = _fitting(start, validation, lr, 0.999), math.ceil(len(data) / 500)
        epochs, counters = _checks(fit, data, validation, seed, 500, an_epoch), fit.counters
        while counters.updates < max_epochs * an_epoch and counters.checks_since_best < 8:
            next(epochs)
            after_epoch(fit.best)
    return fit.best


def fit_to_convergence(
    start: Network, data: Batch, validation: Batch, seed: int, max_updates: int = 6000
) -> Network:
    """Small batches, and a learning rate that falls each time validation CE stalls."""
    between_checks = min(max(math.ceil(len(data) / 64), 5), 60)
    # Validation CE can sit on a plateau for a long time before a pattern is found.
    patience = max(4, 120 // between_checks)
    cap = between_checks * math.ceil(max_updates / between_checks)
    with global_stream(seed, "dropout"):
        fit = _fitting(start, validation, 5e-3, 0.99)
        checks, counters = _checks(fit, data, validation, seed, 64, between_checks), fit.counters
        while counters.updates < cap and counters.decays < 3:
            before = counters.best_loss
            next(checks)
            counters.stalls = 0 if counters.best_loss < before * (1 - 2e-4) else counters.stalls + 1
            if counters.stalls == patience:
                counters.stalls, counters.decays = 0, counters.decays + 1
                fit.network.load_state_dict(fit.best.state_dict())
                fit.optimiser.lr /= 4
    return fit.best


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
    optimiser = Optimiser(network.train().parameters(), 5e-3, CLIP)
    for update, batch in enumerate(islice(_minibatches(data, 64, seed, 0), 1024), 1):
        _update(network, optimiser, batch)
        if update >= 8 and update.bit_count() == 1:
            yield update, network.copy().eval()
