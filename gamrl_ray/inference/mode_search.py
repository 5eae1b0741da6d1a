"""Searching for the parts of p that a proposal never visits.

Importance sampling cannot see them: log Z comes out too low, with a small standard error. Chains of
local edits can, wherever log P has a slope that leads there.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gamrl_ray import progress
from gamrl_ray.inference.pool import LogEnergy, Pool, draws_at_once, resample
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.sequences.batch import PAD, Batch

# Of each kind of start.
STARTS, SCREENED_DRAWS = 32, 40_000
# A chain makes this many edits for each position and other symbol, within these bounds.
SWEEPS, FEWEST_STEPS, MOST_STEPS = 6, 100, 600
# Of each chain's last states, this many are kept.
KEPT_STATES = 40
# A sequence is missed if one draw of it would be more than this share of the estimate of Z.
HEAVY_SHARE = 0.01


@dataclass(frozen=True)
class Found:
    """States of the chains that ended where the reference sample is blind."""

    batch: Batch
    # The sum of P over the distinct ones that are missed, over the estimate of Z.
    proven_share: float
    energy_evaluations: int


@dataclass(frozen=True)
class ModeSearch:
    energy: LogEnergy
    symbols: int
    min_length: int
    max_length: int
    generator: torch.Generator

    def run(self, reference: Reference, broad: Sampler, fitted: Sampler) -> Found:
        """`broad` is the first proposal, and `fitted` a model of what is known of p."""
        screened = Pool.draw(
            self.energy, broad, min(SCREENED_DRAWS, draws_at_once(self.max_length)), self.generator
        )
        tokens = self._starts(screened, reference.pool, fitted)
        steps = min(max(SWEEPS * self.max_length * (self.symbols - 1), FEWEST_STEPS), MOST_STEPS)
        # Climbing finds a basin's peak, and a Metropolis walk from there its typical sequences.
        tokens = self._walk(tokens, steps, is_greedy=True)[-1]
        states = self._walk(tokens, steps, is_greedy=False)
        batch = Batch(states.flatten(0, 1))
        log_energy, pool = self.energy(batch), reference.pool
        log_shares = log_energy - reference.proposal.log_prob(batch) - math.log(pool.draws)
        is_missed = (log_shares - pool.log_z > math.log(HEAVY_SHARE)).view(len(states), -1)
        # Any chain passes through heavy sequences now and then. One that stays there is lost.
        is_lost = is_missed.double().mean(0) > 0.25
        missed = batch[is_missed.flatten()]
        rows = zip(map(tuple, missed.rows()), log_energy[is_missed.flatten()].tolist(), strict=True)
        share = sum(math.exp(min(each - pool.log_z, 50)) for each in dict(rows).values())
        evaluations = screened.draws + 2 * (steps + 1) * len(tokens) + len(batch)
        return Found(Batch(states[:, is_lost].flatten(0, 1)), share, evaluations)

    def _starts(self, screened: Pool, known: Pool, fitted: Sampler) -> Tensor:
        """As `[chain, position]`, padded with PAD."""
        allowed = screened[screened.log_energy.isfinite()]
        surprise = allowed.log_energy - fitted.log_prob(allowed.batch)
        # A far basin begins where the model expects too little, or at the bottom of a valley.
        orders = surprise.argsort(descending=True), allowed.log_energy.argsort()
        parts = [allowed.batch[order[:STARTS]] for order in orders]
        parts += [screened.batch[:STARTS], known.batch[resample(known.weights, 8, self.generator)]]
        parts += [self._periodic(period) for period in (1, 2, 3)]
        return Batch.concat(parts).padded_to(self.max_length).tokens

    def _periodic(self, period: int) -> Batch:
        """The first symbols' patterns, each at the least and at the greatest length."""
        device = self.generator.device
        numbers = torch.arange(min(self.symbols**period, STARTS), device=device)
        places = torch.arange(self.max_length, device=device) % period
        longest = Batch(numbers[:, None] // self.symbols**places % self.symbols)
        if self.min_length == self.max_length or period > 1:
            return longest
        return Batch.concat([longest, longest.padded_to(self.min_length)])

    def _walk(self, tokens: Tensor, steps: int, is_greedy: bool) -> Tensor:
        """Evenly spaced states of the walk's second half, as `[state, chain, position]`."""
        log_energy, kept = self.energy(Batch(tokens)), []
        spacing = max(1, steps // 2 // KEPT_STATES)
        for step in range(steps):
            edited = self._edited(tokens)
            proposed = self.energy(Batch(edited))
            slack = 0.0 if is_greedy else self._uniform(len(tokens)).log()
            # Where P is 0 on both sides, the chain wanders.
            accepted = proposed >= log_energy + slack
            tokens = edited.where(accepted[:, None], tokens)
            log_energy = proposed.where(accepted, log_energy)
            if step >= steps // 2 and (steps - 1 - step) % spacing == 0:
                kept.append(tokens)
            progress.note(f"searching for missed modes: step {step} of {steps}")
        return torch.stack(kept)

    def _edited(self, tokens: Tensor) -> Tensor:
        """Each sequence with one substitution, insertion or deletion, within the length limits."""
        n, device = len(tokens), tokens.device
        lengths, kind = (tokens != PAD).sum(1, keepdim=True), self._uniform(n)[:, None]
        inserts, deletes = (kind < 0.1) | (lengths == 0), (kind > 0.9) & (lengths > 0)
        place = (self._uniform(n)[:, None] * (lengths + inserts)).long()
        positions = torch.arange(self.max_length, device=device)
        shift = (deletes & (positions >= place)).long() - (inserts & (positions > place)).long()
        edited = tokens.gather(1, (positions + shift).clamp(0, self.max_length - 1))
        new_lengths = (lengths + inserts.long() - deletes.long()).clamp(
            self.min_length, self.max_length
        )
        # A deletion that would leave the sequence too short fills its end instead.
        is_new = torch.where(deletes, positions == lengths - 1, positions == place)
        others = 1 + (self._uniform(n)[:, None] * (self.symbols - 1)).long()
        anything = (self._uniform(n)[:, None] * self.symbols).long()
        symbols = anything.where(inserts | deletes, (edited + others) % self.symbols)
        return symbols.where(is_new, edited).masked_fill(positions >= new_lengths, PAD)

    def _uniform(self, n: int) -> Tensor:
        device = self.generator.device
        return torch.rand(n, generator=self.generator, device=device, dtype=torch.float64)
