"""The look-ahead of an automaton, which is a fixed table."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding


class TwistTable(nn.Module):
    """What each next class of tokens adds to log ψ, by the position and the automaton's state."""

    def __init__(self, classes: Tensor, moves: Tensor, increments: Tensor) -> None:
        super().__init__()
        # These are frozen parameters, so that snapshots share them.
        # For each of the prior's classes, the automaton's. The end has 0, which moves nothing.
        self.classes = nn.Parameter(classes, requires_grad=False)
        # `[state, automaton's class]`
        self.moves = nn.Parameter(moves, requires_grad=False)
        # `[position, state, automaton's class]`, and very low for what a requirement rules out.
        self.increments = nn.Parameter(increments, requires_grad=False)

    @classmethod
    def blank(cls, prior_classes: int, max_length: int) -> Self:
        """For a twist without automata."""
        classes, moves = torch.zeros(prior_classes).long(), torch.zeros(1, 1).long()
        return cls(classes, moves, torch.zeros(max_length + 1, 1, 1))

    @property
    def automaton_states(self) -> int:
        """0 for a blank table."""
        return len(self.moves) if self.moves.shape[1] > 1 else 0

    def after(self, states: Tensor, classes: Tensor) -> Tensor:
        """Each sequence's next state."""
        return self.moves.take(states * self.moves.shape[1] + self.classes.take(classes))

    def states(self, inputs: Tensor) -> Tensor:
        """After each of the classes `[step, sequence]`."""
        if len(self.moves) == 1:
            return torch.zeros_like(inputs)
        moves, offsets = self.moves.data, self.classes.take(inputs[1:])
        states = [torch.zeros_like(inputs[0])]
        for offset in offsets:
            states.append(moves.take(offset.add_(states[-1], alpha=moves.shape[1])))
        return torch.stack(states)

    def at(self, positions: Tensor | int, states: Tensor) -> Tensor:
        """From states `[..., sequence]` to increments `[..., class, sequence]`."""
        by_class = embedding(states + positions * len(self.moves), self.increments.flatten(0, 1))
        return by_class.transpose(-1, -2).index_select(-2, self.classes)
