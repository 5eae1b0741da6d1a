"""Distillation: maximum likelihood on exact samples of p, drawn by rejection from the prior."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gamrl_ray.models.model import Scores
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.rejection import Rejection


@dataclass(frozen=True)
class Distill(Rejection):
    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        return -scores.sequences.mean()
