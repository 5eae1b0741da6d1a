"""Sampling a language model's run for each of many prompts, several prompts at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from gamrl_ray.energy.target import Target
from gamrl_ray.errors import UserError, require
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.quasi_rejection import MOST_DRAWS_A_SAMPLE, Pilot
from gamrl_ray.models.model import Model
from gamrl_ray.sequences.batch import Batch, Context, Prompt
from gamrl_ray.tasks.lm.stored import StoredLm

# A prompt's pilot has this many draws for each sample that is asked for, within these bounds.
PILOT_DRAWS_A_SAMPLE, FEWEST_PILOT_DRAWS, MOST_PILOT_DRAWS = 3, 8, 256
# A requirement that the proposal does not know of gets at least this many draws.
FEWEST_TRIES = 400
DRAWS_AT_ONCE, MOST_PROMPTS_AT_ONCE = 192, 16


@dataclass(frozen=True)
class Served:
    """A prompt's samples, with the log of the density that they follow, or why it has none."""

    batch: Batch | None = None
    log_probs: Tensor = torch.empty(0)
    reason: str = ""
    # For samples of the target: all that were drawn for them, and the share of those that count.
    draws: int = 0
    ess: float = 0.0


@dataclass(frozen=True)
class RowSampler:
    lm: StoredLm
    model: Model
    # With a target, the model's samples are corrected towards it.
    target: Target | None
    generator: torch.Generator

    def serve(self, prompts: Sequence[Prompt], n: int) -> Iterator[Served]:
        """In the prompts' order."""
        each = n if self.target is None else self._pilot_draws(n)
        size, left = min(max(DRAWS_AT_ONCE // max(each, 1), 1), MOST_PROMPTS_AT_ONCE), iter(prompts)
        while part := list(islice(left, size)):
            reasons = list(map(self._obstacle, part))
            possible = [prompt for prompt, reason in zip(part, reasons, strict=True) if not reason]
            served = iter(self._served(self.lm.contexts(possible), n) if possible else ())
            yield from (Served(reason=reason) if reason else next(served) for reason in reasons)

    def _obstacle(self, prompt: Prompt) -> str:
        try:
            self.lm.contexts([prompt])
            guide = None if self.model is self.lm.prior else self.lm.guide
            require(
                guide is None or guide.can_meet(prompt),
                f"no text of {self.model.max_length} tokens meets its requirements",
            )
        except UserError as error:
            return str(error)
        return ""

    def _pilot_draws(self, n: int) -> int:
        return min(max(PILOT_DRAWS_A_SAMPLE * n, FEWEST_PILOT_DRAWS), MOST_PILOT_DRAWS)

    def _draw(self, context: Context, counts: list[int]) -> list[Pool]:
        """So many for each prompt."""
        index = context.index.repeat_interleave(context.index.new_tensor(counts))
        batch, log_probs = self.model.sample_given(replace(context, index=index), self.generator)
        pool = Pool(batch, log_probs if self.target is None else self.target(batch), log_probs, 0)
        return [replace(pool[index == row], draws=count) for row, count in enumerate(counts)]

    def _served(self, context: Context, n: int) -> list[Served]:
        count = len(context.inputs)
        if self.target is None or not n:
            return [Served(x.batch, x.log_proposal) for x in self._draw(context, [n] * count)]
        rows = [
            _Row(self.target, n, x) for x in self._draw(context, [self._pilot_draws(n)] * count)
        ]
        while any(counts := [row.wanted() for row in rows]):
            for row, pool in zip(rows, self._draw(context, counts), strict=True):
                row.add(pool, self.generator)
        return [row.served() for row in rows]


class _Row:
    """One prompt's quasi-rejection. A draw is kept if its weight over a uniform passes the bar."""

    def __init__(self, target: Target, n: int, pilot: Pool) -> None:
        self.n, self.pilot, self.pool = n, pilot, replace(pilot[pilot.log_energy.isnan()], draws=0)
        self.keys, self.bar, self.rate = pilot.log_energy[:0], -math.inf, 1 / pilot.draws
        # A threshold costs about as many draws a sample as its pilot had at most, barring luck.
        self.budget = n * min(pilot.draws, MOST_DRAWS_A_SAMPLE)
        if pilot.ess:
            values = target.weighted_values(pilot.batch)
            threshold = Pilot.of(pilot, pilot.log_proposal, values).default_threshold()
            self.bar, self.rate = threshold.log_value, threshold.acceptance

    def wanted(self) -> int:
        """Past the budget, the bar comes down, and only the requirements are still paid for."""
        drawn, kept = self.pool.draws, int((self.keys > self.bar).sum())
        if kept >= self.n:
            return 0
        if drawn < self.budget:
            rate = (kept + 2 * self.rate * self.n) / (drawn + 2 * self.n)
            return min(math.ceil((self.n - kept) / rate), self.budget - drawn)
        is_met = int(self.keys.isfinite().sum()) >= self.n
        return 0 if is_met else min(drawn, max(MOST_DRAWS_A_SAMPLE * self.n, FEWEST_TRIES) - drawn)

    def add(self, pool: Pool, generator: torch.Generator) -> None:
        uniform = torch.rand(len(pool), generator=generator, device=generator.device).clamp(
            min=1e-12
        )
        self.pool = Pool.concat([self.pool, pool])
        self.keys = torch.cat([self.keys, pool.log_weights - uniform.log()])

    def served(self) -> Served:
        if (allowed := int(self.keys.isfinite().sum())) < self.n:
            return Served(
                reason=f"only {allowed} of {self.pool.draws:,} draws met its requirements"
            )
        bar = self.bar
        if (self.keys > bar).sum() < self.n:  # to the best key that is left out
            bar = float(self.keys.topk(self.n + 1).values[-1]) if allowed > self.n else -math.inf
        kept, every = (
            self.pool[(self.keys > bar).nonzero()[: self.n, 0]],
            Pool.concat([self.pilot, self.pool]),
        )

        def log_chances(pool: Pool) -> Tensor:
            return (
                (pool.log_weights - bar).clamp(max=0).where(pool.log_energy.isfinite(), -math.inf)
            )

        log_rate = log_chances(every).logsumexp(0) - math.log(every.draws)
        log_probs = kept.log_proposal + log_chances(kept) - log_rate
        return Served(kept.batch, log_probs, draws=every.draws, ess=every.ess)
