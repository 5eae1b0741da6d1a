"""The train state: all that changes during a run."""

import random
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import torch
from torch import nn

from gamrl_ray.checkpoints import add_tensors, tensors_in
from gamrl_ray.models.model import Model
from gamrl_ray.models.optimiser import Optimiser
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle
from gamrl_ray.training.schedule import Stalls


@dataclass
class Progress:
    updates: int = 0
    # Batches that had no weight.
    skipped: int = 0
    rounds: int = 0
    swaps: int = 0
    energy_evaluations: int = 0
    ess: float = 0.0
    seconds: float = 0.0
    # For a rare target: how far along its path of energies, and whether still on it.
    beta: float | None = None
    annealing: bool = False
    converged: bool = False
    # The measurements of the proposal, and of the policy that was closest to p.
    incumbent: Point | None = None
    best: Point | None = None
    best_step: int = 0

    @property
    def step(self) -> int:
        return self.updates + self.skipped


@dataclass
class TrainState:
    policy: Model
    # A moving average of the policy's weights is less noisy than the weights themselves. It is
    # what gets measured, swapped in and returned.
    average: Model
    optimiser: Optimiser
    # For training, for the curves, and for the choice of contexts.
    generator: torch.Generator
    curve_generator: torch.Generator
    context_generator: random.Random
    # The loss's own parameters and statistics.
    loss: nn.Module = field(default_factory=nn.Module)
    progress: Progress = field(default_factory=Progress)
    stalls: Stalls = field(default_factory=Stalls)
    # None until the first swap, and until the first measurement.
    proposal: Model | None = None
    best: Model | None = None
    # Distillation's samples of p.
    accepted: Batch | None = None

    def to_bundle(self) -> Bundle:
        """As plain data. Between two rounds, this is enough to carry on."""
        tensors = {
            **{x: module.state_dict() for x in _MODULES if (module := getattr(self, x))},
            "generators": {name: getattr(self, name).get_state() for name in _GENERATORS},
            "accepted": {} if self.accepted is None else self.accepted.tensors(),
        }
        bundle = Bundle({"progress": asdict(self.progress), "stalls": asdict(self.stalls)})
        bundle.info["contexts"] = self.context_generator.getstate()
        self.optimiser.store(bundle)
        for group, each in tensors.items():
            add_tensors(bundle, group, each)
        return bundle

    def load(self, bundle: Bundle) -> None:
        """Into the state of a run that has just been set up."""
        tensors = partial(tensors_in, bundle)
        for name in filter(bundle.group, _MODULES):
            setattr(self, name, getattr(self, name) or self.average.copy())
            getattr(self, name).load_state_dict(tensors(name))
        self.optimiser.load(bundle)
        for name, state in tensors("generators").items():
            getattr(self, name).set_state(state)
        if accepted := tensors("accepted", self.policy.device):
            self.accepted = Batch.from_tensors(accepted)
            if self.accepted.context and self.policy.contexts:  # whose texts are not stored
                self.accepted.context = replace(self.policy.contexts, index=accepted["context"])
        info, (version, words, gauss) = bundle.info, bundle.info["contexts"]
        self.context_generator.setstate((version, tuple(words), gauss))
        self.progress, self.stalls = Progress(**info["progress"]), Stalls(**info["stalls"])


_MODULES = ("policy", "average", "loss", "proposal", "best")
_GENERATORS = ("generator", "curve_generator")
