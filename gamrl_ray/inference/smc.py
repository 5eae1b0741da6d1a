"""Twisted sequential Monte Carlo (Zhao et al. 2024), for many independent runs at once.

Particles grow by π, and are weighted towards r(s)·ψ(s) at each prefix and towards P at the end.
Resampling on a ψ that is not calibrated can hurt, so with any other policy only whole sequences
are weighted, by P/π.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray import progress
from gamrl_ray.errors import require
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.models.devices import batching_for
from gamrl_ray.models.model import Model
from gamrl_ray.models.stepping import categorical
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.sequences.batch import END, KEPT_TOKENS, Batch

MAX_PARTICLES = 100_000
# Past this many particles without any weight, sampling gives up.
PATIENCE = 200_000


@dataclass(frozen=True)
class Particles:
    """Each run's particles are next to one another in `batch`."""

    batch: Batch
    # `[run, particle]`, in such a scale that their mean is the run's unbiased estimate of Z.
    log_weights: Tensor

    @property
    def log_z(self) -> Tensor:
        return self.log_weights.logsumexp(1) - math.log(self.log_weights.shape[1])

    def one_each(self, generator: torch.Generator) -> Batch:
        """From each run that has any weight."""
        (runs,) = self.log_z.isfinite().nonzero(as_tuple=True)
        chosen = categorical(self.log_weights[runs].T.log_softmax(0), generator)
        return self.batch[runs * self.log_weights.shape[1] + chosen]


@dataclass(frozen=True)
class Smc:
    energy: LogEnergy
    policy: Model
    particles: int

    def __post_init__(self) -> None:
        most = min(MAX_PARTICLES, KEPT_TOKENS // self.policy.max_length)
        require(
            isinstance(self.particles, int) and 1 <= self.particles <= most,
            f"--particles must be from 1 to {most:,}, not {self.particles}",
        )

    @property
    def runs_at_once(self) -> int:
        rows = self.policy.sequences_at_once(batching_for(self.policy.device))
        return max(1, rows // self.particles)

    def sample(self, n: int, generator: torch.Generator) -> tuple[Batch, Tensor]:
        """Independent samples, a run each, and every run's log Z, those without weight included."""
        parts, missing = [self.policy.sample(0, generator)], n
        estimates = [torch.empty(0, dtype=torch.float64, device=self.policy.device)]
        while missing > 0:
            found = self.run(min(max(missing, len(parts)), self.runs_at_once), generator)
            parts.append(found.one_each(generator))
            estimates.append(found.log_z)
            missing -= len(parts[-1])
            progress.note(f"SMC has {min(n - missing, n):,} of {n:,} samples")
            tried = self.particles * sum(map(len, estimates))
            require(missing < n or tried < PATIENCE, f"none of {tried:,} particles has P(x) > 0")
        return Batch.concat(parts)[:n], torch.cat(estimates)

    def bounds(self, exact: Batch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """For each exact sample of p, a log Z that is too low on average, and one too high."""
        parts = list(exact.chunks(self.runs_at_once))
        lower = [self.run(len(part), generator).log_z for part in parts]
        return torch.cat(lower), torch.cat([self.run(len(x), generator, x).log_z for x in parts])

    @torch.no_grad()
    def run(self, runs: int, generator: torch.Generator, held: Batch | None = None) -> Particles:
        """With `held`, each run's first particle is that sequence.

        That needs a model whose classes are single ids, and so no language model.
        """
        policy, size, n = self.policy, self.particles, runs * self.particles
        resamples = isinstance(policy, Twisted) and policy.is_calibrated and size > 1
        stepper, ids = (
            policy.stepper(),
            torch.zeros(policy.max_length, n, device=policy.device).long(),
        )
        forced = None if held is None else held.padded_to(policy.max_length).teacher_forcing()[1]
        state, previous = stepper.start(n), ids[0].clone()
        running = torch.ones_like(previous, dtype=torch.bool)
        # A particle's log-weight is the log of its present target, less `log_proposal`.
        log_proposal, fixed, learned = torch.zeros(3, n, dtype=torch.float64, device=policy.device)
        fixed = log_proposal = log_proposal + policy.draw_start(state, generator)
        for step in range(policy.max_length):
            log_probs, _ = stepper.step(state, previous)
            chosen = categorical(log_probs, generator)
            if forced is not None:
                chosen[::size] = forced[step]
            drawn, log_within = policy.draw_within(state, chosen, generator)
            ids[step] = previous = drawn * running
            log_proposal = log_proposal + (_of(log_probs, chosen) + log_within) * running
            if resamples:
                fixed = fixed + (_of(state.fixed, chosen) + log_within) * running
                learned = torch.where(running, _of(state.learned, chosen), learned)
            running = previous != END
            if not running.any():
                break
            if resamples and step + 1 < policy.max_length:
                log_weights = (fixed + learned - log_proposal).view(runs, size)
                rows, log_weights = _resampled(log_weights, generator, keeps_first=held is not None)
                state, ids = stepper.select(state, rows), ids[:, rows]
                previous, running, fixed, learned = (
                    x[rows] for x in (previous, running, fixed, learned)
                )
                log_proposal = fixed + learned - log_weights
        batch = policy.in_context(Batch.from_ids(ids).pack(policy.symbols).trimmed())
        return Particles(batch, (self.energy(batch) - log_proposal).view(runs, size))


def _of(by_class: Tensor, classes: Tensor) -> Tensor:
    return by_class.gather(0, classes[None])[0].double()


def _resampled(
    log_weights: Tensor, generator: torch.Generator, keeps_first: bool
) -> tuple[Tensor, Tensor]:
    """Each particle's ancestor and weight. A run resamples once its ESS is below half."""
    runs, size = log_weights.shape
    weights = log_weights.softmax(1)
    is_due = weights.square().sum(1, keepdim=True) > 2 / size
    drawn = torch.multinomial(weights, size, replacement=True, generator=generator)
    if keeps_first:
        drawn[:, 0] = 0
    own = torch.arange(runs * size, device=weights.device).view(runs, size)
    mean = log_weights.logsumexp(1, keepdim=True) - math.log(size)
    return own[:, :1].add(drawn).where(is_due, own).flatten(), mean.where(
        is_due, log_weights
    ).flatten()
