"""A language model times fixed look-aheads: g(a | s) ∝ r(a | s) · ψ(s·a).

It is frozen like the prior and keeps traces in the same way, so a learned twist can stand on it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from gamrl_ray.models.pretrained.language_model import (
    LmState,
    entries,
    probabilities,
)
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.traces import Key, Traces, packed_trace
from gamrl_ray.models.stepping import categorical
from gamrl_ray.sequences.batch import END, Batch, Context, Prompt

# Below every log ψ that is possible, yet finite, since a tokenizer may decode in a way of its own.
RULED_OUT = -2000.0
# A head is told between which of these -log ψ lies: how many nats the target still asks for.
NEEDS = (0.1, 0.7, 2.0, 5.0, 10.0, 20.0)
# The latest step's share in a class's running rate, and the gain in nats from which it is needed.
RECENCY, NEEDED_GAIN = 0.25, 3.0
# Nats, over the tokens that are left. With few tries, a rare word falls short of its mean rate.
HASTE = 3.0


@dataclass(frozen=True, eq=False)
class Lookahead:
    """An automaton, and the log of the weight still to come from each of its states.

    Tokens that move the automaton alike and have the same Markov class make one cell.
    """

    # By token: its class in the automaton, and its cell.
    classes: Tensor
    cells: Tensor
    # By cell: its class in the automaton, its column in `log_values`, and whether it is the end.
    cell_classes: Tensor
    cell_columns: Tensor
    cell_ends: Tensor
    # `[state, automaton's class]`
    moves: Tensor
    gains: Tensor | None
    # `[position, state, column]` of the token at that position, and `[position, state]` of the end.
    log_values: Tensor
    endings: Tensor
    # Whether any sequence within the length cap is accepted.
    can_be_met: bool
    # By the automaton's class: the Markov model's probability of it.
    rates: Tensor
    # ψ is raised to this power. At 0 it only masks what is ruled out.
    sharpness: float = 1.0
    # From 0 to 1, how far a class's rate in the text so far replaces that probability.
    adaptation: float = 0.0
    # May correct the states, from the sequences so far.
    reread: Callable[[Batch, Tensor], Tensor] | None = None

    def log_twists(self, position: int, states: Tensor) -> Tensor:
        """As `[sequence, cell]`."""
        distinct, rows = states.unique(return_inverse=True)
        following = self.moves[distinct].index_select(1, self.cell_classes).long()
        values = self.log_values[position]
        ahead = values.take(following * values.shape[1] + self.cell_columns)
        if self.gains is not None:
            ahead += self.gains[distinct].index_select(1, self.cell_classes)
        ahead = self.endings[position, distinct, None].where(self.cell_ends, ahead)
        return (self.sharpness * ahead).masked_fill_(ahead.isneginf(), RULED_OUT)[rows]

    def adapted(
        self, position: int, by_cell: Tensor, probs: Tensor, ratios: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Also gives the running `ratios` of the prior's rates to the Markov model's, as roots.

        Most texts make a rare word far less likely than its mean, and a few far more. A word that
        will stay unlikely is worth more now, and would otherwise be put off to the last token.
        """
        masses = torch.zeros_like(ratios).index_add_(1, self.classes, probs)
        ratios = ratios.lerp((masses / self.rates).sqrt(), RECENCY)
        gains = by_cell - by_cell.median(1, keepdim=True).values
        haste = HASTE / max(len(self.log_values) - position - 1, 1)
        shifts = self.adaptation * (haste - 2 * ratios.log()).index_select(1, self.cell_classes)
        return by_cell + shifts * (gains / NEEDED_GAIN).clamp(0, 1), ratios


class Guide(Protocol):
    """A mixture, whose components have no sequence in common. Most guides have a single one."""

    def log_shares(self, prompt: Prompt) -> list[float]: ...

    def lookaheads(self, prompt: Prompt, component: int) -> tuple[Lookahead, ...]: ...

    def component_of(self, batch: Batch) -> Tensor: ...


@dataclass
class Steering:
    """Where each of a batch's sequences stands in its look-aheads."""

    routes: list[tuple[Lookahead, ...]]
    context: Context
    # By sequence: its route, its component's log-share, each look-ahead's state, and its tokens.
    route_of: Tensor
    log_shares: Tensor
    states: Tensor
    # For `Lookahead.adapted`, which only a route's first one uses.
    ratios: Tensor
    tokens: Tensor | None = None
    # The prior's own probabilities at the last step, as `[sequence, token]`.
    prior_probs: Tensor = torch.empty(0)

    @classmethod
    def of(cls, guide: Guide, context: Context, components: Tensor) -> "Steering":
        pairs = list(zip(context.index.tolist(), components.tolist(), strict=True))
        own = {pair: guide.lookaheads(context.prompt(pair[0]), pair[1]) for pair in set(pairs)}
        shares = {index: guide.log_shares(context.prompt(index)) for index, _ in own}
        numbers = {route: n for n, route in enumerate(dict.fromkeys(own[pair] for pair in pairs))}
        route_of = components.new_tensor([numbers[own[pair]] for pair in pairs])
        log_shares = torch.tensor([shares[x][part] for x, part in pairs], device=components.device)
        states = components.new_zeros(len(pairs), max(map(len, numbers)))
        ratios = log_shares.new_ones(len(pairs), max(len(route[0].rates) for route in numbers))
        return cls(list(numbers), context, route_of, log_shares, states, ratios)

    def select(self, rows: Tensor) -> "Steering":
        columns = self.route_of[rows], self.log_shares[rows], self.states[rows], self.ratios[rows]
        tokens = None if self.tokens is None else self.tokens[rows]
        return Steering(self.routes, self.context[rows], *columns, tokens)

    def step(self, ids: Tensor, logits: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """After these ids: g's probabilities, and the features with two more columns.

        The first is for log r of the token that is drawn, and the second is the need.
        """
        latest = ids[:, None] - 1
        self.tokens = latest[:, :0] if self.tokens is None else torch.cat([self.tokens, latest], 1)
        position, self.prior_probs = self.tokens.shape[1], probabilities(logits)
        twisted, log_scale = logits.clone(), torch.zeros_like(logits[:, 0])
        for number, route in enumerate(self.routes):
            (rows,) = (self.route_of == number).nonzero(as_tuple=True)
            for place, each in enumerate(route if len(rows) else ()):
                states = self.states[rows, place]
                if position:
                    states = each.moves[states, each.classes[latest[rows, 0].clamp(min=0)]].long()
                if each.reread:
                    states = each.reread(Batch(self.tokens[rows], self.context[rows]), states)
                self.states[rows, place], by_cell = states, each.log_twists(position, states)
                if each.adaptation:
                    own = rows, slice(len(each.rates))
                    by_cell, self.ratios[own] = each.adapted(
                        position, by_cell, self.prior_probs[rows], self.ratios[own]
                    )
                log_scale[rows] += (top := by_cell.amax(1))
                twisted.index_add_(0, rows, (by_cell - top[:, None]).index_select(1, each.cells))
        probs = probabilities(twisted)
        # The normaliser E_r ψ follows from any one token, without another pass over them all.
        best = probs.argmax(1)
        ratio = entries(self.prior_probs, best).log() - entries(probs, best).log()
        log_mean = log_scale + ratio + entries(twisted, best) - entries(logits, best)
        need = torch.bucketize(-log_mean, log_mean.new_tensor(NEEDS))
        return probs, torch.cat([pad(features, (0, 1)), need[:, None]], 1)


class Guided(LmPrior):
    kind = "guided"

    def __init__(self, prior: LmPrior, guide: Guide) -> None:
        super().__init__(prior.base, prior.classes, prior.contexts, prior.max_length)
        self.guide, self._prior_traces = guide, prior.traces
        self.traces = Traces(
            prior.base.embeddings.shape[1] + 2, len(prior.classes), self.max_length
        )
        (self._ends,) = (prior.classes.of_token == END).nonzero(as_tuple=True)

    def draw_start(self, state: LmState, generator: torch.Generator | None) -> Tensor:
        assert generator is not None
        used, rows = state.context.index.unique(return_inverse=True)
        shares = [self.guide.log_shares(state.context.prompt(each)) for each in used.tolist()]
        components = categorical(
            torch.tensor(shares, device=self.device)[rows].T.contiguous(), generator
        )
        state.steering = Steering.of(self.guide, state.context, components)
        return state.steering.log_shares

    def _packed_step(self, state: LmState, ids: Tensor, log_within: Tensor) -> Tensor:
        assert state.steering is not None
        return self._step_of(state.steering, state.features, state.log_masses, ids, log_within)

    def _step_of(
        self,
        steering: Steering,
        features: Tensor,
        log_masses: Tensor,
        ids: Tensor,
        log_within: Tensor,
    ) -> Tensor:
        """The choice of a component counts as a part of the first token."""
        assert steering.tokens is not None
        drawn = entries(steering.prior_probs, (ids - 1).clamp(min=0))
        features[:, -2] = drawn.where(ids != END, steering.prior_probs[:, self._ends].sum(1)).log()
        is_first = steering.tokens.shape[1] == 0
        return packed_trace(features, log_masses, log_within + steering.log_shares * is_first)

    def _scores_to_keep(
        self, batch: Batch, keys: list[Key], packed: Tensor, log_probs: Tensor
    ) -> list[float]:
        """The same pass has given log r. Its rounding must cancel between log g and the prior's."""
        counted = self.class_ids(batch)[2].T
        log_priors = (packed[:, :, self.traces.sizes[0] - 2] * counted).double().sum(1).tolist()
        rows = zip(keys, log_priors, log_probs.tolist(), strict=True)
        return [
            own - prior + self._prior_traces.first_score(key, prior) for key, prior, own in rows
        ]

    @torch.no_grad()
    def _run_on(self, batch: Batch) -> list[Tensor]:
        assert batch.context is not None
        classes, steps = self.class_ids(batch)[1], []
        inputs, targets, _ = batch.teacher_forcing()
        logits, features = self.base.forced(batch, len(classes))
        steering = Steering.of(self.guide, batch.context, self.guide.component_of(batch))
        for step, (before, ids, own) in enumerate(zip(inputs, targets, classes, strict=False)):
            probs, extended = steering.step(before, logits[:, step], features[:, step])
            log_masses = self.classes.masses(probs).log()
            log_within = entries(probs, (ids - 1).clamp(min=0)).log() - entries(log_masses, own)
            steps.append(
                self._step_of(steering, extended, log_masses, ids, log_within * (own != END))
            )
        return self._keep(batch, torch.stack(steps, 1))[0]
