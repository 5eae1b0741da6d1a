"""What the tasks that match a distribution over sequences have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import torch

from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.errors import require
from gamrl_ray.evaluation.description import Description, described, stored_vocabulary
from gamrl_ray.evaluation.exact import assess_exactly
from gamrl_ray.evaluation.metrics import SAMPLES, Evaluation, assess_policy, divergence
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import NETWORKS, register_network
from gamrl_ray.models.policy import Policy
from gamrl_ray.options import Choice, Space, option
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Outcome, Report, Task, exhibit
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.loop import Training
from gamrl_ray.training.monitor import Monitor
from gamrl_ray.training.off_policy import OffPolicy
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.twisting import Start, twisted_start

SOURCES = {"data": "data", "prior": "r", "ebm": "energy", "policy": "π"}
MAX_TOKENS = 100_000_000
NOTICEABLE_KL = 0.02
OWN_SAMPLES = 500


def network_option(default: str) -> Any:
    return option(default, f"{', '.join(NETWORKS)} or module:Class", tunes="prior")


@dataclass(frozen=True, kw_only=True)
class MatchingTask(Task):
    ALGORITHMS = ALGORITHMS
    algorithm_class = Algorithm
    added_options: ClassVar[tuple[str, ...]] = (
        "network",
        "round_updates",
        "target_ess",
        "automata",
    )
    # Whether --policy auto is twisted, for the algorithms that can train one.
    prefers_twist: ClassVar[bool] = False

    # From Python, this may be the class itself.
    network: str = network_option("lstm")
    policy: Literal["auto", "copy", "twisted"] = option(
        "auto", "train a copy of the prior, or freeze it and learn a twist", tunes="training"
    )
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.network, str) or self.network not in self._networks:
            kind = register_network(self.network)
            self._networks[kind.kind] = kind
            object.__setattr__(self, "network", kind.kind)

    @cached_property
    def _networks(self) -> dict[str, type[Network]]:
        """The classes travel with the task, since a worker may be unable to import them."""
        return {}

    def network_class(self) -> type[Network]:
        return register_network(self._networks[self.network])

    def classes(self, *algorithms: str) -> list[type]:
        return [*super().classes(*algorithms), self.network_class()]

    def identity(self) -> Json:
        """Where only copies are trained, the id is what it was before there was a choice."""
        options = super().identity()
        if self.policy == "copy" or (self.policy == "auto" and not self.prefers_twist):
            options.pop("policy", None)
        return options

    def carrying_on(self, options: Json) -> Self:
        if self.policy != "auto" or not self.prefers_twist or "policy" in options:
            return self
        changed = self.with_settings({"policy": "copy"})
        del vars(changed)["id"]
        return changed

    def is_twisted(self, algorithm: Algorithm | None = None) -> bool:
        """An algorithm with a loop of its own may reach into the network, so it must ask."""
        if self.policy != "auto" or algorithm is None:
            return self.policy == "twisted" or (self.policy == "auto" and self.prefers_twist)
        can_twist = "twisted" in algorithm.policies and type(algorithm).train is Algorithm.train
        return "copy" not in algorithm.policies or (self.prefers_twist and can_twist)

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

    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        """From what `prepare` gave."""
        raise NotImplementedError

    def study(self, prepared: Bundle, replicate: Replicate, device: torch.device) -> Evaluation:
        """Release 1.0's name for `evaluation`. A subclass may give either."""
        return self.evaluation(prepared, replicate, device)

    def extra_metrics(
        self, policy: Policy, replicate: Replicate, generator: torch.Generator
    ) -> Point:
        return {}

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

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Algorithm,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        self.network_class()  # so that the stored prior can be restored
        evaluation = self.study(prepared, replicate, device)
        shared, seed = described(prepared), replicate.seed
        monitor, start = Monitor(evaluation.problem, report), None
        if self.is_twisted(algorithm):
            start = self._twist(monitor, seed)
        training = Training(monitor.problem, self.schedule(algorithm), algorithm.lr, seed, monitor)
        summary = algorithm.run(training)
        policy, generator = training.average, stream(seed, "evaluation", device)
        assessed, warnings = assess_policy(evaluation, policy, generator)
        if replicate.phase == "eval":
            assessed |= assess_exactly(evaluation, policy, stream(seed, "exact", device))
        metrics = shared["metrics"] | summary | assessed
        if monitor.retargeted:
            del metrics["kl"], metrics["kl_error"], metrics["tvd"]
            metrics["kl_own_target"] = _kl_afresh(training.problem, policy, generator)
        metrics |= self.extra_metrics(policy, replicate, generator)
        if start is not None:
            metrics["automaton_states"] = start.states
        warnings += _training_warnings(training, metrics, is_off=bool(warnings))
        warnings += start.warnings if start else []
        model = prepared.without("data", "validation", "test", "validation_sample")
        policy.store(model, "policy")
        texts = stored_vocabulary(model).decode(policy.sample(5, generator))
        examples = [exhibit("Samples of π", ["sequence"], [[text] for text in texts])]
        if evaluation.features:
            examples.append(_moments_table(list(evaluation.features), shared, metrics))
        return Outcome(metrics, model, examples, shared["warnings"] + warnings)

    def _twist(self, monitor: Monitor, seed: int) -> Start:
        """Pose the monitor's problem for a twisted policy. Its clock counts the time this takes."""
        problem = monitor.problem
        assert isinstance(problem.start, Network)
        start = twisted_start(problem.start, problem.tilt if self.automata else (), seed)
        monitor.first = monitor.problem = replace(
            problem, start=start.policy, start_leads=bool(start.states)
        )
        monitor.own_samples = OWN_SAMPLES
        return start


def _kl_afresh(problem: Problem, policy: Policy, generator: torch.Generator) -> float:
    """KL from a target that training has moved, on samples that did not steer it."""
    assert problem.validation_sample is not None
    draws, energy = problem.validation_sample.draws, problem.energy
    fresh = Reference.draw(
        energy, problem.prior, SAMPLES, draws, generator, draws, policy.max_length
    )
    return divergence(fresh, energy, policy, generator)


def _training_warnings(training: Training, metrics: Point, is_off: bool) -> list[str]:
    progress = training.state.progress
    if not progress.updates and not progress.converged:
        return ["no sample had any weight, so the policy was never updated"]
    if progress.annealing:
        return ["training ended on an easier energy: raise --max-updates"]
    warnings, schedule = [], training.schedule
    # A rate that falls linearly always runs to the cap, which is only news if the policy is off.
    if not progress.converged and (is_off or not schedule.linear_decay):
        warnings.append(
            f"the cap of {schedule.max_updates} updates ended the run: raise --max-updates"
        )
    advice = "try a lower --lr or a higher --batch-size"
    if metrics.get("best_step") == 0 and not training.problem.start_leads:
        warnings.append(
            f"training only led further from p than the prior is, so π is its start: {advice}"
        )
    elif metrics.get("kl", 0) > metrics["kl_prior"] + NOTICEABLE_KL:
        warnings.append(f"by KL, the policy is further from p than the prior is: {advice}")
    return warnings


def check_tokens(size: int, length: int) -> None:
    require(
        size * length <= MAX_TOKENS,
        f"a size of {size:,} at length {length:,} is past the limit of {MAX_TOKENS:,} tokens",
    )


def _moments_table(features: list[str], shared: Description, metrics: Point) -> Json:
    energy = shared["energy"]
    weights = energy["weights"] if energy["kind"] == "gam" else {}
    sources = [each for each in SOURCES if f"moment_{each}:{features[0]}" in metrics]
    return exhibit(
        "Weights and moments",
        ["feature", "λ", *(SOURCES[source] for source in sources)],
        [
            [name, weights.get(name), *(metrics[f"moment_{source}:{name}"] for source in sources)]
            for name in features
        ],
    )
