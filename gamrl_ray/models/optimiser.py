"""Adam with a clipped gradient: the optimiser of every network here."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gamrl_ray.errors import DivergedError


class Optimiser:
    def __init__(
        self, parameters: Iterable[Tensor], lr: float, clip: float, memory: float = 0.99
    ) -> None:
        self.parameters, self.clip = list(parameters), clip
        self.adam = torch.optim.Adam(self.parameters, lr, betas=(0.9, memory), fused=True)

    @property
    def lr(self) -> float:
        return float(self.adam.param_groups[0]["lr"])

    @lr.setter
    def lr(self, lr: float) -> None:
        for group in self.adam.param_groups:
            group["lr"] = lr * group.get("speed", 1.0)

    def include(self, parameters: Iterable[Tensor], speed: float = 1.0) -> None:
        """Also train these, such as a critic's, at `speed` times the learning rate."""
        if added := list(parameters):
            self.parameters += added
            self.adam.add_param_group({"params": added, "lr": speed * self.lr, "speed": speed})

    def step(self, loss: Tensor) -> None:
        self.adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, self.clip, foreach=True)
        self.adam.step()

    def check_finite(self) -> None:
        """Separate from `step`, so that a GPU is not waited for at every update."""
        if not torch.stack([each.isfinite().all() for each in self.parameters]).all():
            raise DivergedError("a parameter is no longer finite")
