"""Two estimates of ∇R(π) = E_{s~μ, a~π} A(s, a) · ∇log π(a|s), for a softmax policy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gamrl_ray.options import LogRange, Space, Tunable, option
from gamrl_ray.tasks.mdp.analysis import Analysis
from gamrl_ray.tasks.mdp.model import Mdp

Gradient = Callable[[np.ndarray], np.ndarray]
CHAINS = 512


def _draw(probabilities: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    cumulative = probabilities.cumsum(1)
    return np.asarray((cumulative[:, :-1] <= generator.random((len(cumulative), 1))).sum(1))


class Simulator:
    """Many copies of an MDP, which show a learner their transitions and nothing else."""

    def __init__(self, mdp: Mdp, generator: np.random.Generator) -> None:
        self._mdp, self._generator = mdp, generator
        self.states = generator.integers(len(mdp.rewards), size=CHAINS)

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Move `states` on, and return the rewards."""
        rewards = self._mdp.rewards[self.states, actions]
        self.states = _draw(self._mdp.transitions[self.states, actions], self._generator)
        return np.asarray(rewards)


@dataclass(frozen=True)
class ExactGradient(Tunable):
    lr: float = option(0.1, "learning rate")

    def estimator(self, mdp: Mdp, generator: np.random.Generator) -> Gradient:
        return lambda policy: Analysis(mdp, policy).gradient


@dataclass(frozen=True)
class ActorCritic(ExactGradient):
    """The advantage is the temporal difference δ = r - R̄ + V(s′) - V(s), with R̄ and V learned."""

    lr: float = option(0.01, "learning rate")
    critic_lr: float = option(0.3, "the step of the actor-critic's value table", least=1e-6)

    def space(self) -> Space:
        return super().space() | {"critic_lr": LogRange(0.03, 1.0)}

    def estimator(self, mdp: Mdp, generator: np.random.Generator) -> Gradient:
        simulator, values, gain = Simulator(mdp, generator), np.zeros(len(mdp.rewards)), 0.0

        def gradient(policy: np.ndarray) -> np.ndarray:
            nonlocal gain
            states = simulator.states
            actions = _draw(policy[states], generator)
            surprises = simulator.step(actions) - gain + values[simulator.states] - values[states]
            by_action = np.zeros_like(policy)
            np.add.at(by_action, (states, actions), surprises)
            by_state, visits = by_action.sum(1), np.bincount(states, minlength=len(policy))
            values[:] += self.critic_lr * by_state / np.maximum(visits, 1)
            gain += self.critic_lr / 10 * float(surprises.mean())
            return np.asarray((by_action - policy * by_state[:, None]) / CHAINS)

        return gradient


ALGORITHMS = {"actor_critic": ActorCritic(), "exact_gradient": ExactGradient()}
