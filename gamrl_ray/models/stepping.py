"""Running a model a token at a time, to sample and score without gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from gamrl_ray.models.devices import Batching
from gamrl_ray.sequences.batch import END, Context

# Above this share of distinct prefixes, copying states costs more than sharing them saves.
WORTH_SHARING = 0.7


class Stepper(Protocol):
    """Runs a model a token at a time. A state is the stepper's own, such as a key-value cache."""

    def start(self, n: int, context: Context | None = None) -> Any:
        """The state of `n` empty sequences. Their first id is END."""

    def step(self, state: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Append `ids` in place. Gives log π as `[class, sequence]`, and `[unit, sequence]`."""

    def select(self, state: Any, rows: Tensor) -> Any:
        """A new state of these sequences, which may repeat."""


class Walker(Protocol):
    """Runs a model over whole sequences. Ids are `[step, sequence]`, and log π is in float64."""

    def sample(self, n: int, steps: int, generator: torch.Generator) -> tuple[Tensor, Tensor]: ...

    def score(self, ids: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class LstmWeights:
    """An LSTM with its embeddings folded in, as the CPU kernel takes it."""

    # `[id, input]`
    embedding: Tensor
    # Each layer's `[gate and unit, unit and then input]`, and its bias `[step, gate and unit]`.
    layers: list[tuple[Tensor, Tensor]]
    # `[id, unit]` and `[step, id]`
    output: Tensor
    output_bias: Tensor


@dataclass(frozen=True)
class StepWalker:
    """For any model, by its stepper."""

    stepper: Stepper
    device: torch.device
    batching: Batching

    def sample(self, n: int, steps: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        def choose(step: int, log_probs: Tensor) -> Tensor:
            return categorical(log_probs, generator)

        return walk(self.stepper, n, steps, choose, self.device, self.batching)

    def score(self, ids: Tensor) -> Tensor:
        shape = ids.shape[1], len(ids)
        return walk(self.stepper, *shape, lambda step, _: ids[step], self.device, self.batching)[1]


def walk(
    stepper: Stepper,
    n: int,
    steps: int,
    choose: Callable[[int, Tensor], Tensor],
    device: torch.device,
    batching: Batching,
) -> tuple[Tensor, Tensor]:
    """Extend `n` sequences by the ids that `choose(step, log_probs)` picks, and add up log π.

    While that pays, sequences with the same prefix share one row of the state.
    """
    ids = torch.empty(steps, n, dtype=torch.long, device=device)
    total = torch.zeros(n, dtype=torch.float64, device=device)
    running = torch.ones(n, dtype=torch.long, device=device)
    row = torch.zeros_like(running) if batching.shares_prefixes and n >= 512 else None
    previous = running.new_full((n if row is None else 1,), END)
    state = stepper.start(len(previous))
    for step in range(steps):
        log_probs, _ = stepper.step(state, previous)
        if row is not None:
            log_probs = log_probs.gather(1, row.expand(len(log_probs), -1))
        previous = torch.mul(choose(step, log_probs), running, out=ids[step])
        total += log_probs.gather(0, previous[None])[0].mul_(running)
        running = previous.clamp(max=1)
        if (step + 1) % batching.steps_between_end_checks == 0 and not running.sum():
            break
        if row is not None:
            parents, row, previous = _branch(row * running, previous, len(log_probs))
            state = stepper.select(state, parents)
    return ids[: step + 1], total


def _branch(row: Tensor, chosen: Tensor, ids: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """Give each distinct prefix a row. Returns their parents, each sequence's, and the last ids."""
    keys = row * ids + chosen
    used = torch.bincount(keys).clamp_(max=1)
    distinct = used.nonzero()[:, 0]
    if len(distinct) > WORTH_SHARING * len(keys):
        return row, None, chosen
    return distinct // ids, used.cumsum(0).take(keys) - 1, distinct % ids


def uniforms(generator: torch.Generator, *shape: int) -> Tensor:
    """Never 0, which float32 draws once in 2²⁴: it would pick the first class, however rare."""
    return torch.empty(shape, device=generator.device).uniform_(2**-25, 1, generator=generator)


def categorical(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """One row a column of `[class, sequence]`, by inverting the cumulative distribution."""
    cumulative = log_probs.exp()
    if len(cumulative) > 32 and cumulative.T.is_contiguous():  # so a binary search is quicker
        cumulative = cumulative.T.cumsum_(1)
        uniform = uniforms(generator, len(cumulative), 1)
        chosen = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
        return chosen[:, 0].clamp(max=len(log_probs) - 1)
    if len(cumulative) > 32:
        cumulative.cumsum_(0)
    else:  # cumsum is slow down a short first axis; a triangular product is not
        cumulative = cumulative.new_ones(len(cumulative), len(cumulative)).tril_() @ cumulative
    uniform = uniforms(generator, cumulative.shape[1])
    return cumulative[:-1].le_(uniform.mul_(cumulative[-1])).sum(0).long()
