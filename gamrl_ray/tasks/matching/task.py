"""Matching a distribution with a network that is trained from scratch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import torch

from gamrl_ray.errors import require
from gamrl_ray.evaluation.description import described, stored_vocabulary
from gamrl_ray.evaluation.exact import assess_exactly
from gamrl_ray.evaluation.metrics import SAMPLES, Evaluation, assess_policy, divergence
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import NETWORKS, register_network
from gamrl_ray.models.policy import Policy
from gamrl_ray.options import option
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Outcome, Report, exhibit
from gamrl_ray.tasks.matching.base import DistributionTask, moments_table, training_warnings
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.loop import Training
from gamrl_ray.training.monitor import Monitor
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.twisting import Start, twisted_start

MAX_TOKENS = 100_000_000


def network_option(default: str) -> Any:
    return option(default, f"{', '.join(NETWORKS)} or module:Class", tunes="prior")


@dataclass(frozen=True, kw_only=True)
class MatchingTask(DistributionTask):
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

    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        """From what `prepare` gave."""
        raise NotImplementedError

    def extra_metrics(
        self, policy: Policy, replicate: Replicate, generator: torch.Generator
    ) -> Point:
        return {}

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Algorithm,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        self.network_class()  # so that the stored prior can be restored
        evaluation = self.evaluation(prepared, replicate, device)
        shared, seed = described(prepared), replicate.seed
        monitor, start = Monitor(evaluation.problem, report), None
        if self.is_twisted(algorithm):
            start = self._twist(monitor, seed)
        schedule = self._schedule_for(evaluation.problem, algorithm)
        training = Training(monitor.problem, schedule, algorithm.lr, seed, monitor)
        summary = algorithm.run(training)
        policy, generator = training.average, stream(seed, "evaluation", device)
        assessed, warnings = assess_policy(evaluation, policy, generator)
        if replicate.phase == "eval" and not evaluation.is_frugal:
            assessed |= assess_exactly(evaluation, policy, stream(seed, "exact", device))
        metrics = shared["metrics"] | summary | assessed
        if monitor.retargeted:
            del metrics["kl"], metrics["kl_error"], metrics["tvd"]
            metrics["kl_own_target"] = _kl_afresh(training.problem, policy, generator)
        metrics |= self.extra_metrics(policy, replicate, generator)
        if start is not None:
            metrics["automaton_states"] = start.states
        warnings += training_warnings(training, metrics, is_off=bool(warnings))
        warnings += start.warnings if start else []
        model = prepared.without("data", "validation", "test", "validation_sample")
        policy.store(model, "policy")
        texts = stored_vocabulary(model).decode(policy.sample(5, generator))
        examples = [
            exhibit(
                "Samples of π",
                ["sequence"],
                [[text] for text in texts],
                is_shareable="private" not in model.info,
            )
        ]
        if evaluation.features:
            energy = shared["energy"]
            weights, specs = (
                (energy["weights"], energy["features"]) if energy["kind"] == "gam" else ({}, {})
            )
            examples.append(moments_table(list(evaluation.features), weights, metrics, specs))
        return Outcome(metrics, model, examples, shared["warnings"] + warnings)

    def _schedule_for(self, problem: Problem, algorithm: Algorithm) -> Schedule:
        schedule, sample = self.schedule(algorithm), problem.validation_sample
        if self.max_updates or sample is None or not schedule.shortened_below_kl:
            return schedule
        return schedule.for_distance(sample.kl(problem.start.log_prob(sample.batch)))

    def _twist(self, monitor: Monitor, seed: int) -> Start:
        """Pose the monitor's problem for a twisted policy. Its clock counts the time this takes."""
        problem = monitor.problem
        assert isinstance(problem.start, Network)
        start = twisted_start(problem.start, problem.tilt if self.automata else (), seed)
        monitor.first = monitor.problem = replace(
            problem, start=start.policy, start_leads=bool(start.states)
        )
        monitor.own_samples = self.schedule().own_samples
        return start


def _kl_afresh(problem: Problem, policy: Policy, generator: torch.Generator) -> float:
    """KL from a target that training has moved, on samples that did not steer it."""
    assert problem.validation_sample is not None
    draws, energy = problem.validation_sample.draws, problem.energy
    fresh = Reference.draw(
        energy, problem.prior, SAMPLES, draws, generator, draws, policy.max_length
    )
    return divergence(fresh, energy, policy, generator)


def check_tokens(size: int, length: int) -> None:
    require(
        size * length <= MAX_TOKENS,
        f"a size of {size:,} at length {length:,} is past the limit of {MAX_TOKENS:,} tokens",
    )
