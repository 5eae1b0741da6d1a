"""Adam with a clipped gradient: the optimiser of every network here.

It calls PyTorch's functional Adam. The class would import the compiler, for seconds a process.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

from gamrl_ray.checkpoints import add_tensors, tensors_in
from gamrl_ray.errors import DivergedError
from gamrl_ray.storage import Bundle


class Optimiser:
    def __init__(
        self, parameters: Iterable[Tensor], lr: float, clip: float, memory: float = 0.99
    ) -> None:
        self.lr, self.clip, self.memory = lr, clip, memory
        self.parameters: list[Tensor] = []
        # For each parameter.
        self.moments: list[dict[str, Tensor]] = []
        self._groups: list[tuple[range, float]] = []
        self.include(parameters)

    def include(self, parameters: Iterable[Tensor], speed: float = 1.0) -> None:
        """Also train these, such as a critic's, at `speed` times the learning rate."""
        first = len(self.parameters)
        for each in parameters:
            zeros = {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq")}
            self.moments.append(zeros | {"step": torch.zeros((), device=each.device)})
            self.parameters.append(each)
        self._groups.append((range(first, len(self.parameters)), speed))

    def step(self, loss: Tensor) -> None:
        for each in self.parameters:
            each.grad = None
        loss.backward()
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        # Adam's own pass divides the gradients by this, which clips them.
        scale = (norm / self.clip).clamp_(min=1).float()
        for numbers, speed in self._groups:
            self._update([n for n in numbers if self.parameters[n].grad is not None], speed, scale)

    @torch.no_grad()
    def _update(self, numbers: list[int], speed: float, scale: Tensor) -> None:
        weights = [self.parameters[n] for n in numbers]
        means, squares, steps = (
            [self.moments[n][name] for n in numbers] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients = [each.grad for each in weights if each.grad is not None]
        adam(
            weights, gradients, means, squares, [], steps, fused=True, amsgrad=False, beta1=0.9,
            beta2=self.memory, lr=speed * self.lr, weight_decay=0.0, eps=1e-8, maximize=False,
            grad_scale=scale,
        )  # fmt: skip

    def store(self, bundle: Bundle) -> None:
        bundle.info["lr"] = self.lr
        for number, moments in enumerate(self.moments):
            add_tensors(bundle, f"adam {number}", moments)

    def load(self, bundle: Bundle) -> None:
        self.lr = bundle.info["lr"]
        for number, moments in enumerate(self.moments):
            for name, stored in tensors_in(bundle, f"adam {number}").items():
                moments[name].copy_(stored)

    def check_finite(self) -> None:
        """Separate from `step`, so that a GPU is not waited for at every update."""
        if not torch.stack(torch._foreach_norm(self.parameters, math.inf)).isfinite().all():
            raise DivergedError("a parameter is no longer finite")
