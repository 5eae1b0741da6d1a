"""The log-variance loss, or VarGrad (Richter et al. 2020).

δ = log π(x) - log P(x) is the same for all x only where π = p, so this descends its variance. That
is trajectory balance with log Z solved for. Past `knee` nats from the mean, the square goes on as
a line (Huber 1964), so that a few samples far from p do not steer an update.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import huber_loss

from gamrl_ray.models.model import Scores
from gamrl_ray.options import option
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.off_policy import OffPolicy


@dataclass(frozen=True)
class LogVariance(OffPolicy):
    knee: float = option(1.0, "nats past which log_variance's loss is linear", least=1e-6)

    def positivity_needed_by(self) -> str:
        return "log_variance"

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        gaps = scores.sequences - samples.log_target
        return 2 * huber_loss(gaps, gaps.mean().expand_as(gaps), delta=self.knee)
