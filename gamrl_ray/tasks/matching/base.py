"""The options, checks and warnings of every task that matches a distribution."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.errors import require
from gamrl_ray.options import Choice, Space, option
from gamrl_ray.results.records import Point
from gamrl_ray.storage import Json
from gamrl_ray.tasks.base import Task, exhibit
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.loop import Training
from gamrl_ray.training.off_policy import OffPolicy
from gamrl_ray.training.problem import Traits
from gamrl_ray.training.schedule import Schedule

SOURCES = {"data": "data", "prior": "r", "ebm": "energy", "policy": "π"}
NOTICEABLE_KL = 0.02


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

    @abstractmethod
    def is_twisted(self, algorithm: Algorithm | None = None) -> bool: ...

    def settings(self) -> Json:
        schedule, own = asdict(self.schedule()), super().settings()
        return {name: schedule.get(name, value) for name, value in own.items()}

    def derived_settings(self) -> list[str]:
        return [] if self.target_ess else ["target_ess"]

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

    def space(self, algorithm: str) -> Space:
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


def training_warnings(
    training: Training, metrics: Point, is_off: bool, budget: str = "--max-updates"
) -> list[str]:
    progress = training.state.progress
    if not progress.updates and not progress.converged:
        return ["no sample had any weight, so the policy was never updated"]
    if progress.annealing:
        return ["training ended on an easier energy: raise --max-updates"]
    warnings, schedule = [], training.schedule
    # A rate that falls linearly always runs to the cap, which is only news if the policy is off.
    if progress.energy_evaluations >= schedule.max_evaluations:
        warnings += ["the budget of calls ended the run: raise --max-calls"] * is_off
    elif not progress.converged and (is_off or not schedule.linear_decay):
        warnings.append(f"the cap of {schedule.max_updates} updates ended the run: raise {budget}")
    advice = "try a lower --lr or a higher --batch-size"
    if metrics.get("best_step") == 0 and not training.problem.start_leads:
        warnings.append(
            f"training only led further from p than the prior is, so π is its start: {advice}"
        )
    elif metrics.get("kl", 0) > metrics["kl_prior"] + NOTICEABLE_KL:
        warnings.append(f"by KL, the policy is further from p than the prior is: {advice}")
    return warnings


def moments_table(
    features: list[str],
    weights: Mapping[str, float],
    metrics: Point,
    specs: Mapping[str, str] | None = None,
) -> Json:
    sources = [each for each in SOURCES if f"moment_{each}:{features[0]}" in metrics]
    columns = ["feature", "λ", *(SOURCES[source] for source in sources)]
    rows: list[list[Any]] = [
        [name, weights.get(name), *(metrics[f"moment_{source}:{name}"] for source in sources)]
        for name in features
    ]
    # The motif study's features have short names, and are 1 where their pattern is absent.
    if any(spec != name for name, spec in (specs or {}).items()):
        columns += ["its spec", "share of π with the pattern"]
        for row in rows:
            spec = (specs or {})[row[0]]
            row += [spec, 1 - row[-1] if spec.startswith("not:") else None]
    return exhibit("Weights and moments", columns, rows, is_shareable=True)
