"""Matching a distribution with a network that is trained from scratch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from gamrl_ray.energy.twisting import twisted_start
from gamrl_ray.errors import require
from gamrl_ray.evaluation.assessment import Assessment
from gamrl_ray.evaluation.description import stored_vocabulary
from gamrl_ray.models.model import Model
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import NETWORKS, register_network
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.options import option
from gamrl_ray.sequences.vocabulary import Codec
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.matching.base import DistributionTask
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.schedule import Schedule

MAX_TOKENS = 100_000_000


def network_option(default: str) -> Any:
    return option(default, f"{', '.join(NETWORKS)} or module:Class", tunes="prior")


@dataclass(frozen=True, kw_only=True)
class MatchingTask(DistributionTask):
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

    def __setstate__(self, state: Json) -> None:
        """A worker must know the classes in order to restore a stored prior."""
        vars(self).update(state)
        for kind in self._networks.values():
            register_network(kind)

    def network_class(self) -> type[Network]:
        return register_network(self._networks[self.network])

    def identity(self) -> Json:
        is_copy = self.policy == "auto" and not self.prefers_twist
        return super().identity() | {"policy": "copy" if is_copy else self.policy}

    def is_twisted(self, algorithm: Algorithm | None = None) -> bool:
        """By default an algorithm with a loop of its own gets a copy, whose layers it may use."""
        if self.policy != "auto" or algorithm is None:
            return self.policy == "twisted" or (self.policy == "auto" and self.prefers_twist)
        can_twist = "twisted" in algorithm.policies and type(algorithm).train is Algorithm.train
        return "copy" not in algorithm.policies or (self.prefers_twist and can_twist)

    def first_policy(
        self, problem: Problem, algorithm: Algorithm, seed: int
    ) -> tuple[Model, list[str]]:
        if not self.is_twisted(algorithm):
            return problem.start, []
        assert isinstance(problem.start, Network)
        terms = [term for term in problem.target.terms if term.weight != 0 and self.automata]
        return twisted_start(problem.start, terms, seed)

    def schedule_for(self, problem: Problem, algorithm: Algorithm, size: int) -> Schedule:
        schedule, sample = self.schedule(algorithm), problem.validation_sample
        if self.max_updates or sample is None or not schedule.shortened_below_kl:
            return schedule
        prior = problem.start.prior if isinstance(problem.start, Twisted) else problem.start
        return schedule.for_distance(sample.kl(prior.log_prob(sample.batch)))

    def codec(self, prepared: Bundle) -> Codec:
        return stored_vocabulary(prepared)

    def stored_model(self, prepared: Bundle, policy: Model, found: Assessment) -> Bundle:
        model = prepared.without("data", "validation", "test", "validation_sample")
        policy.store(model, "policy")
        if isinstance(policy, Twisted):
            policy.prior.store(model, "policy_prior")
        return model


def check_tokens(size: int, length: int) -> None:
    require(
        size * length <= MAX_TOKENS,
        f"a size of {size:,} at length {length:,} is past the limit of {MAX_TOKENS:,} tokens",
    )
