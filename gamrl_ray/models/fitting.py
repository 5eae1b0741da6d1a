"""The state of training a prior, which carries on from a checkpoint."""

import math
from dataclasses import asdict, dataclass
from typing import Generic, TypeVar

import torch

from gamrl_ray import progress
from gamrl_ray.checkpoints import add_tensors, begin_loop, tensors_in
from gamrl_ray.models.model import Model
from gamrl_ray.models.optimiser import Optimiser
from gamrl_ray.storage import Bundle

Fitted = TypeVar("Fitted", bound=Model)


@dataclass
class Counters:
    updates: int = 0
    best_loss: float = math.inf
    checks_since_best: int = 0
    stalls: int = 0
    decays: int = 0


class Fitting(Generic[Fitted]):
    """Make it inside the `global_stream` that seeds dropout."""

    def __init__(self, network: Fitted, optimiser: Optimiser) -> None:
        self.network, self.optimiser, self.best = network, optimiser, network.copy().eval()
        self.counters, self._loop = Counters(), begin_loop(optimiser.parameters)
        self._dropout = _global_generator(network.device)
        if (stored := self._loop.stored) is not None:
            self.counters = Counters(**stored.info["counters"])
            self.network.load_state_dict(tensors_in(stored, "network"))
            self.best.load_state_dict(tensors_in(stored, "best"))
            self.optimiser.load(stored)
            self._dropout.set_state(tensors_in(stored, "dropout")["state"])
            self._loop.offer(self._to_bundle)

    def note(self, loss: float) -> None:
        """Of the validation data."""
        self.counters.checks_since_best += 1
        if loss < self.counters.best_loss:
            self.counters.best_loss, self.counters.checks_since_best = loss, 0
            self.best = self.network.copy().eval()

    def pause(self) -> None:
        """Call where the state is whole."""
        updates, loss = self.counters.updates, self.counters.best_loss
        best = f", validation CE {loss:.4f}" if loss < math.inf else ""
        progress.note(f"fitting the prior: {updates:,} updates{best}")
        self._loop.offer(self._to_bundle)

    def _to_bundle(self) -> Bundle:
        bundle = Bundle({"counters": asdict(self.counters)})
        add_tensors(bundle, "network", self.network.state_dict())
        add_tensors(bundle, "best", self.best.state_dict())
        add_tensors(bundle, "dropout", {"state": self._dropout.get_state()})
        self.optimiser.store(bundle)
        return bundle


def _global_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda" and torch.cuda.is_initialized():
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.default_generator
