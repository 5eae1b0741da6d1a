"""Exact analysis of a policy, and the best gain that any policy has."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linprog

from gamrl_ray.tasks.mdp.model import Mdp, recurrent_states

# d(t) is followed until it is this small, or for as many steps as a few seconds allow.
MIXED, MOST_STEPS, MOST_OPERATIONS = 1e-6, 20_000, 2e10
ROUNDING, MOST_SWEEPS = 1e-9, 1000


@dataclass(frozen=True, eq=False)
class Analysis:
    mdp: Mdp
    # π(action | state), as `[state, action]`.
    policy: np.ndarray

    @cached_property
    def chain(self) -> np.ndarray:
        return np.asarray(np.einsum("sa,sat->st", self.policy, self.mdp.transitions))

    @cached_property
    def stationary(self) -> np.ndarray:
        recurrent_states(self.chain)
        states = len(self.chain)
        return np.linalg.solve((np.eye(states) - self.chain + 1).T, np.ones(states))

    @cached_property
    def gain(self) -> float:
        return float(self.stationary @ (self.policy * self.mdp.rewards).sum(1))

    @cached_property
    def advantages(self) -> np.ndarray:
        """A(s, a) = Σ_t E[r_t - gain], from the Poisson equation."""
        excess = self.mdp.rewards - self.gain
        system = np.eye(len(self.chain)) - self.chain + self.stationary
        values = np.linalg.solve(system, (self.policy * excess).sum(1))
        return np.asarray(excess + self.mdp.transitions @ values)

    @property
    def gradient(self) -> np.ndarray:
        """Of the gain, in the logits of a softmax policy."""
        centred = self.advantages - (self.policy * self.advantages).sum(1, keepdims=True)
        return np.asarray(self.stationary[:, None] * self.policy * centred)

    @cached_property
    def distances(self) -> list[float]:
        """d(1), d(2), ...: the largest L1 distance from stationarity after t steps."""
        ahead, distances = self.chain, []
        for _ in range(min(MOST_STEPS, int(MOST_OPERATIONS / len(ahead) ** 3))):
            distances.append(float(abs(ahead - self.stationary).sum(1).max()))
            if distances[-1] < MIXED:
                break
            ahead = ahead @ self.chain
        return distances

    @property
    def mixing(self) -> float | None:
        """The least γ with d(t) ≤ γᵗ for all t, which is d(1); None if that is not below 1."""
        return self.distances[0] if self.distances[0] < 1 - ROUNDING else None

    @property
    def textbook_bound(self) -> float:
        """r_max / (1 - γ). It is one step short, so an advantage can exceed it."""
        largest = float(abs(self.mdp.rewards).max())
        return math.inf if self.mixing is None else largest / (1 - self.mixing)

    @property
    def advantage_bound(self) -> float:
        """|A| ≤ (max R - min R) · (2 + ½ Σ d(t)), which always holds."""
        if self.distances[-1] > 1 - ROUNDING:
            return math.inf
        total = sum(self.distances) / (1 - self.distances[-1])
        return float(np.ptp(self.mdp.rewards)) * (2 + total / 2)


def optimal_gain(mdp: Mdp) -> float:
    """A linear program over how often each state and action comes up.

    Only recurrent states count: a policy that tries every action leaves the others for good.
    """
    kept = recurrent_states(mdp.transitions.mean(1))
    transitions, rewards = mdp.transitions[kept][:, :, kept], mdp.rewards[kept]
    states = len(rewards)
    balance = (np.eye(states)[:, None] - transitions).reshape(-1, states).T
    tolerances = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    solution = linprog(
        -rewards.ravel(),
        A_eq=np.vstack([balance[1:], np.ones(rewards.size)]),
        b_eq=np.eye(states)[-1],
        options=tolerances,
    )
    if not solution.success:
        raise ArithmeticError(f"the linear program for the optimal gain failed: {solution.message}")
    return _sharpened(transitions, rewards, -np.append(0, solution.eqlin.marginals[:-1]))


def _sharpened(transitions: np.ndarray, rewards: np.ndarray, values: np.ndarray) -> float:
    """The solver drops tiny chances, which costs digits. Value iteration wins them back.

    Whatever the values, the optimum lies between the least and the greatest backup.
    """
    for _ in range(MOST_SWEEPS):
        backups = (rewards + transitions @ values).max(1) - values
        if np.ptp(backups) <= 1e-13 * abs(rewards).max():
            break
        # Half steps converge on a periodic chain too.
        values = values + (backups - backups[0]) / 2
    return float(backups.max())
