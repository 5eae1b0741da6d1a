"""What an algorithm is: a config, a source of minibatches and a loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from gamrl_ray.checkpoints import checkpointing
from gamrl_ray.errors import UserError, require
from gamrl_ray.models.model import Model, Scores
from gamrl_ray.options import Tunable
from gamrl_ray.results.records import Point
from gamrl_ray.seeding import global_stream
from gamrl_ray.training import loop
from gamrl_ray.training.loss import LossState, Minibatch
from gamrl_ray.training.problem import Traits
from gamrl_ray.training.training import Training


@dataclass(frozen=True)
class Algorithm(Tunable):
    """Subclass a source (OffPolicy, OnPolicy, Rejection or Conditional), and give `loss`."""

    # If so, a run returns the policy that was closest to p, and otherwise the last.
    aims_at_target: ClassVar[bool] = False
    needs_positive_energy: ClassVar[bool] = False
    # The kinds of policy that it can train.
    policies: ClassVar[tuple[str, ...]] = ("copy", "twisted")
    # The learning rate of the loss's own parameters, in multiples of the policy's.
    state_speed: ClassVar[float] = 1.0

    def loss(self, samples: Minibatch, scores: Scores, state: Any) -> Tensor:
        """One number to descend. It changes none of its arguments."""
        raise UserError(f"{type(self).__name__} needs a method loss(samples, scores, state)")

    def initial_state(self, start: Model) -> LossState:
        return LossState()

    def observe(self, samples: Minibatch, scores: Scores, state: Any) -> Point:
        """Before each loss: update running statistics in `state`, and give numbers to log."""
        return {}

    def positivity_needed_by(self) -> str | None:
        """The name to give in a refusal, if the loss needs P(x) > 0 everywhere."""
        return type(self).__name__ if self.needs_positive_energy else None

    def check(self, traits: Traits) -> None:
        """Refuse an energy that this algorithm cannot match."""
        self.check_positive(traits.positive)

    def check_positive(self, is_positive: object) -> None:
        name = self.positivity_needed_by()
        require(
            name is None or is_positive,
            f"{name} needs P(x) > 0 everywhere, and this energy rules some sequences out: "
            "use dpg_off",
        )

    def draws_a_round(self, training: Training) -> int:
        """How often a round calls `sample`."""
        return 1

    def sample(self, training: Training) -> Any:
        """Fresh samples, in whatever form `weigh` takes."""
        raise UserError(f"{type(self).__name__} needs a source: subclass OffPolicy or OnPolicy")

    def weigh(self, training: Training, drawn: Any) -> Iterable[Minibatch]:
        """One minibatch for each update."""
        return [drawn]

    def swap(self, training: Training, measured: Point) -> None:
        """After each round, for a source that has a proposal."""

    def set_up(self, training: Training) -> None:
        with global_stream(training.seed, "value"):
            own = self.initial_state(training.problem.start).to(training.policy.device)
        training.state.loss = own
        training.state.optimiser.include(own.parameters(), self.state_speed)

    def train(self, training: Training) -> None:
        loop.train(self, training)

    def run(self, training: Training) -> Point:
        """Train from the start or from a checkpoint, and leave the result in `training.average`."""
        self.set_up(training)
        if type(self).train is Algorithm.train:
            training.carry_on()
            self.train(training)
        else:  # we cannot know what another loop keeps, so it gets no checkpoints
            with checkpointing(None):
                self.train(training)
        monitor, state = training.monitor, training.state
        return monitor.return_to_best(state) if self.aims_at_target else monitor.summary(state)
