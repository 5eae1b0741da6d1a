"""A finite MDP: built in, random, or from a file."""

import json
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.stats import binom

from gamrl_ray.errors import UserError, require
from gamrl_ray.sequences.text import read_lines

MAX_STATES, MAX_ACTIONS = 500, 50


@dataclass(frozen=True, eq=False)
class Mdp:
    """`transitions[state, action, next state]`, and the expected `rewards[state, action]`."""

    transitions: np.ndarray
    rewards: np.ndarray

    def __post_init__(self) -> None:
        shape = self.rewards.shape
        require(
            len(shape) == 2 and min(shape) > 0 and self.transitions.shape == (*shape, shape[0]),
            f"rewards must be [state][action] and transitions [state][action][state], not {shape} "
            f"and {self.transitions.shape}",
        )
        check_limits(*shape)
        require(np.isfinite(self.rewards).all(), "a reward is not a finite number")
        sums = self.transitions.sum(2)
        for state, action in np.argwhere(~(abs(sums - 1) <= 1e-6) | (self.transitions < 0).any(2)):
            problem = f"sum to {sums[state, action]:.7g}, not 1"
            if (self.transitions[state, action] < 0).any():
                problem = "include a negative number"
            raise UserError(f"the transitions of state {state}, action {action} {problem}")
        object.__setattr__(self, "transitions", self.transitions / sums[:, :, None])
        recurrent_states(self.transitions.mean(1))


def check_limits(states: int, actions: int) -> None:
    require(
        states <= MAX_STATES and actions <= MAX_ACTIONS,
        f"{states} states and {actions} actions: the limits are {MAX_STATES} and {MAX_ACTIONS}",
    )


def recurrent_states(chain: np.ndarray) -> np.ndarray:
    """A mask of the one class of states that the chain cannot leave."""
    count, labels = connected_components(chain > 0, connection="strong")
    origins, destinations = np.nonzero(chain)
    closed = sorted(
        set(range(count)) - set(labels[origins[labels[origins] != labels[destinations]]])
    )
    examples = " and ".join(str(np.argmax(labels == label)) for label in closed[:2])
    require(
        len(closed) == 1,
        f"no unique stationary distribution: states {examples} never reach each other",
    )
    return np.asarray(labels == closed[0])


def access_control() -> Mdp:
    """Sutton and Barto's example 10.2. State 4·free + i has the i-th priority; action 1 accepts."""
    servers, priorities = 10, (1, 2, 4, 8)
    transitions = np.zeros((servers + 1, 4, 2, servers + 1, 4))
    rewards = np.zeros((servers + 1, 4, 2))
    for free, action in product(range(servers + 1), range(2)):
        taken = int(action and free > 0)
        freed = binom.pmf(np.arange(servers + 1) - (free - taken), servers - free + taken, 0.06)
        transitions[free, :, action] = freed[:, None] / len(priorities)
        rewards[free, :, action] = np.multiply(priorities, taken)
    return Mdp(transitions.reshape(44, 2, 44), rewards.reshape(44, 2))


def river_swim() -> Mdp:
    """Strehl and Littman's six states. Action 0 drifts down, and action 1 swims up."""
    transitions, rewards = np.zeros((6, 2, 6)), np.zeros((6, 2))
    for state in range(6):
        transitions[state, 0, max(state - 1, 0)] = 1
        moves = {-1: 0.7, 0: 0.3} if state == 5 else {-1: 0.1, 0: 0.6, 1: 0.3}
        for move, chance in moves.items():
            transitions[state, 1, max(state + move, 0)] += chance
    rewards[0, 0], rewards[5, 1] = 5, 0.3 * 10_000
    return Mdp(transitions, rewards)


def random_mdp(states: int, actions: int, seed: int) -> Mdp:
    check_limits(states, actions)
    generator = np.random.default_rng(seed)
    transitions = generator.dirichlet(np.full(states, 0.3), (states, actions))
    return Mdp(transitions, generator.random((states, actions)))


def read_mdp(path: str) -> Mdp:
    text = "\n".join(read_lines(path))
    try:
        stored = json.loads(text)
        return Mdp(*(np.array(stored[name], dtype=float) for name in ("transitions", "rewards")))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f'{path} needs "transitions" and "rewards", as regular arrays of numbers'
        ) from None
