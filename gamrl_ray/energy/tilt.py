"""The tilt, log P(x) - log r(x), as a sum of terms that a twist may have automata for."""

from dataclasses import dataclass

import numpy as np

from gamrl_ray.features.automata import Automaton, NoAutomaton
from gamrl_ray.features.specs import Feature
from gamrl_ray.sequences.batch import Batch


@dataclass(frozen=True)
class Term:
    name: str
    feature: Feature
    # None for a requirement.
    weight: float | None

    def automaton(self, probe: Batch) -> Automaton | None:
        """It is first tried on the `probe`, since a tokenizer may decode in a way of its own."""
        if self.feature.automaton is None:
            return None
        automaton, values = self.feature.automaton(), self.feature.measure(probe).double()
        if not np.allclose(automaton.values(probe.tokens.cpu().numpy()), values.cpu().numpy()):
            raise NoAutomaton("it disagrees with the feature on some samples")
        return automaton.as_requirement() if self.weight is None else automaton.scaled(self.weight)
