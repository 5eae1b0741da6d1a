"""The one training loop."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.training.training import Training

if TYPE_CHECKING:
    from gamrl_ray.training.algorithm import Algorithm


def train(
    algorithm: "Algorithm", training: Training, until: Callable[[], bool] = lambda: False
) -> None:
    """Rounds of updates, up to the stopping rule, the cap, or a round after which `until` holds."""
    state = training.state
    while training.begin_round():
        for _ in range(algorithm.draws_a_round(training)):
            # Sample from the proposal, the policy or the prior.
            drawn = algorithm.sample(training)
            # Weigh the samples against the target, and cut them into minibatches.
            for samples in algorithm.weigh(training, drawn):
                # Update the policy.
                scores = training.policy.score(samples.batch)
                training.observed.append(algorithm.observe(samples, scores, state.loss))
                loss = algorithm.loss(samples, scores, state.loss)
                require(
                    isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad,
                    f"{type(algorithm).__name__}.loss must give one number that depends on the "
                    "scores",
                )
                training.descend(loss)
        # Evaluate the policy, and make it the proposal if it has become the better one.
        algorithm.swap(training, training.evaluate())
        if until():
            return
        training.end_round()
