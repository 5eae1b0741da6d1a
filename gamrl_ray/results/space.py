"""What a plan stores for the cells that differ only in size: their search space, and their ids."""

from dataclasses import asdict, dataclass, field

from gamrl_ray.options import Choice, Conditions, Space
from gamrl_ray.storage import Json, digest


@dataclass(frozen=True)
class SearchSpace:
    dimensions: Space
    # The algorithm's settings, with what the user has fixed.
    defaults: Json
    # The task's own settings, which a run has unless its `params` say otherwise.
    implied: Json = field(default_factory=dict)
    # The dimensions that the user gave. The others admit their default, even outside their range.
    bounded: list[str] = field(default_factory=list)
    unused_when: Conditions = field(default_factory=dict)
    # Of the user's code, if the runs have any.
    fingerprint: str | None = None
    # What the first trial sets: the nearest to the defaults that the user's ranges allow.
    nearest: Json = field(default_factory=dict)
    # The task's settings that change the prior, and the id of all else that a preparation needs.
    prior_settings: list[str] = field(default_factory=list)
    preparation_id: str = ""
    # The task's id and options, where an axis makes them differ from the plan's.
    task_id: str | None = None
    options: Json | None = None

    @property
    def searches_prior(self) -> bool:
        """If so, each trial may need a preparation of its own."""
        return bool(self.dimensions.keys() & self.prior_settings)

    def is_same_as(self, other: "SearchSpace") -> bool:
        """For the search. JSON has no tuples, so they are compared as JSON."""
        names = "dimensions", "defaults", "implied", "bounded", "unused_when"
        own, others = (digest([asdict(x)[name] for name in names]) for x in (self, other))
        return own == others

    def choices(self) -> list[Json]:
        """The defaults, and then each value of each choice."""
        chosen = {k: v.values for k, v in self.dimensions.items() if isinstance(v, Choice)}
        return [self.defaults, *({name: x} for name, values in chosen.items() for x in values)]

    def _effective(self, params: Json) -> Json:
        """All that a run has, less the settings that have no effect beside the others."""
        values = self.implied | params
        return {
            name: value
            for name, value in values.items()
            if not any(values.get(x) in idle for x, idle in self.unused_when.get(name, {}).items())
        }

    def searched(self, params: Json) -> Json:
        values = self._effective(params)
        return {name: values[name] for name in self.dimensions if name in values}

    def setting(self, suggested: Json) -> Json:
        """A trial's `params`. A setting that has no effect keeps its default."""
        effective = self._effective(self.defaults | suggested)
        return self.defaults | {name: x for name, x in suggested.items() if name in effective}

    def holds(self, params: Json) -> bool:
        """Whether a recorded trial could have come from this space."""
        values, usual = self._effective(params), self.implied | self.defaults
        # A setting that follows another's unless it is given has no implied value.
        if (self.defaults.keys() | set(self.bounded)) - self.implied.keys() - params.keys():
            return False
        return all(
            (name in self.dimensions and value in self.dimensions[name])
            or (name not in self.bounded and name in usual and value == usual[name])
            for name, value in values.items()
        )
