"""A Markov model of a language model, whose state is the last token's class.

It averages the model's whole next-token distributions, and counts no tokens. So each position of
a rollout informs every token, rare ones too.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gamrl_ray.models.pretrained.language_model import LmState
from gamrl_ray.models.pretrained.prior import LmPrior

# How many visits the mean over all classes counts for in each class's own mean.
SMOOTHING = 1.0
# No class is ever impossible, so only an automaton rules anything out.
LEAST_LOG = -30.0


@dataclass(frozen=True, eq=False)
class MarkovModel:
    """Its logarithms are in float16, as they are stored."""

    # `[token]`
    classes: np.ndarray
    log_tokens: np.ndarray
    # `[last class, next class]`
    log_moves: np.ndarray

    @cached_property
    def tokens(self) -> np.ndarray:
        """Each token's probability, over all positions."""
        return np.exp(self.log_tokens.astype(np.float64))

    @cached_property
    def masses(self) -> np.ndarray:
        return np.bincount(self.classes, self.tokens)

    @cached_property
    def moves(self) -> np.ndarray:
        moves = np.exp(self.log_moves.astype(np.float32))
        return np.asarray(moves / moves.sum(1, keepdims=True))

    @cached_property
    def without_state(self) -> "MarkovModel":
        """With two classes: the end, and all else."""
        classes = self.classes.clip(max=1)
        log_masses = np.log(np.bincount(classes, self.tokens))
        return MarkovModel(classes, self.log_tokens, np.tile(log_masses, (2, 1)))


class Observed(LmPrior):
    """The prior, which adds up its distributions as it is sampled."""

    def __init__(self, prior: LmPrior) -> None:
        super().__init__(prior.base, prior.classes, prior.contexts, prior.max_length)
        self.traces, size = prior.traces, len(prior.classes)
        self.token_sums = torch.zeros(self.symbols, device=self.device)
        self.move_sums = torch.zeros(size, size, device=self.device)

    def draw_within(
        self, state: LmState, classes: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        assert state.cursor is not None
        self.token_sums += state.probs.sum(0)
        last = self.classes.of_token[state.cursor.tokens[:, -1]]
        self.move_sums.index_add_(0, last, state.log_masses.exp())
        return super().draw_within(state, classes, generator)

    def markov_model(self) -> MarkovModel:
        tokens = self.token_sums / self.token_sums.sum()
        moves = self.move_sums + SMOOTHING * self.classes.masses(tokens)
        logs = (
            x.log().clamp(min=LEAST_LOG).half()
            for x in (tokens, moves / moves.sum(1, keepdim=True))
        )
        return MarkovModel(*(each.cpu().numpy() for each in (self.classes.of_token, *logs)))
