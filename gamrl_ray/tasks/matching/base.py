"""The options and checks of every task that matches a distribution, and what each must say."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

import torch

from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.errors import require
from gamrl_ray.evaluation.assessment import Assessment
from gamrl_ray.evaluation.metrics import Evaluation
from gamrl_ray.models.model import Model
from gamrl_ray.options import Choice, Space, Tunable, option
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.sequences.vocabulary import Codec
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Outcome, Report, Task
from gamrl_ray.tasks.matching.pipeline import train_and_assess
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.off_policy import OffPolicy
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class DistributionTask(Task):
    ALGORITHMS = ALGORITHMS
    algorithm_class = Algorithm

    automata: bool = option(True, "start a twist from the features' automata", tunes="training")
    max_updates: int | None = option(None, "cap on a policy's updates", least=1, tunes="training")
    batch_size: int | None = option(
        None, "sequences in each of a policy's updates", least=1, most=10**6, tunes="training"
    )
    round_updates: int | None = option(
        None, "updates a round", least=1, most=10**4, tunes="training"
    )
    target_ess: int | None = option(
        None,
        "a round's effective sample size; by default it follows the batch size",
        least=1,
        tunes="training",
    )

    # The flag that buys more training.
    budget_flag: ClassVar[str] = "--max-updates"

    @abstractmethod
    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        """The problem and the evidence to judge it by, from what `prepare` gave."""

    @abstractmethod
    def first_policy(
        self, problem: Problem, algorithm: Algorithm, seed: int
    ) -> tuple[Model, list[str]]:
        """Where training starts, with any warnings."""

    @abstractmethod
    def schedule_for(self, problem: Problem, algorithm: Algorithm, size: int) -> Schedule: ...

    @abstractmethod
    def stored_model(self, prepared: Bundle, policy: Model, found: Assessment) -> Bundle:
        """What sampling and scoring need later."""

    @abstractmethod
    def codec(self, prepared: Bundle) -> Codec: ...

    def extra_metrics(
        self, policy: Model, found: Assessment, replicate: Replicate, generator: torch.Generator
    ) -> Point:
        return {}

    def cost_metrics(
        self, evaluation: Evaluation, policy: Model, found: Assessment, replicate: Replicate
    ) -> Point:
        """What a sample of the target costs."""
        return {}

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Algorithm,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        return train_and_assess(self, prepared, replicate, algorithm, report, device)

    @abstractmethod
    def is_twisted(self, algorithm: Algorithm | None = None) -> bool: ...

    def settings(self, derived: bool = True) -> Json:
        schedule = asdict(self.schedule())
        own = {name: schedule.get(name, value) for name, value in super().settings().items()}
        if not (derived or self.target_ess):
            del own["target_ess"]  # it follows the batch size
        return own

    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def default_schedule(self) -> Schedule: ...

    def with_lr_up_to(self, most: float) -> Mapping[str, Algorithm]:
        return {name: replace(x, lr=min(x.lr, most)) for name, x in self.ALGORITHMS.items()}

    def twisted_schedule(self) -> Schedule:
        return self.default_schedule()

    def masks_every_zero(self) -> bool:
        """Whether automata can keep a policy from all that the energy rules out."""
        return False

    def default_algorithms(self) -> tuple[str, ...]:
        return ("distill", "dpg_off") if self.traits().bounded else ("dpg_off",)

    def default_algorithm(self) -> str:
        """A twist starts so near p that only a loss whose noise vanishes there gains much."""
        return "dpg_baseline" if self.is_twisted() else super().default_algorithm()

    def check(self, size: int, algorithm: Algorithm) -> None:
        kind, traits = "twisted" if self.is_twisted(algorithm) else "copy", self.traits()
        require(
            kind in algorithm.policies,
            f"{type(algorithm).__name__} needs --policy {algorithm.policies[0]}",
        )
        if kind == "twisted" and self.automata and self.masks_every_zero():
            traits = replace(traits, positive=True)
        algorithm.check(traits)
        uses_data = isinstance(algorithm, OffPolicy) and algorithm.swap_test == "validation"
        require(
            traits.has_data or not uses_data,
            "the swap test 'validation' needs data, and this task has none",
        )

    def space(self, algorithm: Tunable) -> Space:
        space = super().space(algorithm)
        if "swap_test" in space and not self.traits().has_data:
            space["swap_test"] = Choice(("kl", "always", "never"))
        return space

    def schedule(self, algorithm: Algorithm | None = None) -> Schedule:
        schedule = (
            self.twisted_schedule() if self.is_twisted(algorithm) else self.default_schedule()
        )
        batch_size = self.batch_size or schedule.batch_size
        return replace(
            schedule,
            max_updates=self.max_updates or schedule.max_updates,
            batch_size=batch_size,
            round_updates=self.round_updates or schedule.round_updates,
            target_ess=self.target_ess
            or max(1, schedule.target_ess * batch_size // schedule.batch_size),
        )
