"""How a task's metrics are searched on and tabulated.

A sweep stores its layout, so that tables need neither the task nor its data.
"""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Quantity:
    """A metric of a run, divided by another where `over` names one."""

    label: str
    metric: str
    over: str | None = None


@dataclass(frozen=True)
class Objective:
    """A figure that a search makes small, or large."""

    label: str
    metric: str
    minimise: bool

    @property
    def sign(self) -> int:
        """Multiplying by this turns the figure into a loss."""
        return 1 if self.minimise else -1

    def __str__(self) -> str:
        """As --objective takes it."""
        return f"{'min' if self.minimise else 'max'}:{self.metric}"


@dataclass(frozen=True)
class Ratio:
    """Two metrics of one size and seed. A side with no algorithm is shared by all of them."""

    name: str
    label: str
    numerator: tuple[str | None, str]
    denominator: tuple[str | None, str]
    # By size, as text, since these pass through JSON.
    published: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Panel:
    """A table and a figure against size: the references, then each algorithm's `metric`."""

    name: str
    title: str
    metric: str
    references: dict[str, str]

    @classmethod
    def of_moments(cls, number: int, feature: str, energy: str = "GAM") -> "Panel":
        """Named by number, because a feature's text is the user's and may not suit a file name."""
        sources = {"data": "data", "r": "prior", energy: "ebm"}
        references = {label: f"moment_{source}:{feature}" for label, source in sources.items()}
        return cls(
            f"feature_{number + 1}", f"Mean of {feature}", f"moment_policy:{feature}", references
        )


@dataclass(frozen=True)
class Layout:
    objective: Quantity
    minimise: bool
    size_label: str
    ratios: list[Ratio]
    panels: list[Panel]
    # The columns of the table that compares algorithms, under the name of that table's file.
    league: list[Quantity]
    # The algorithm that its paired differences are taken from.
    baseline: str
    # What runs log at each step, besides the step and the objective.
    curves: list[Quantity]
    # A curve to draw against another, such as KL against energy evaluations.
    efficiency: tuple[Quantity, Quantity] | None = None
    # A counter whose increases are marked on training curves.
    events: Quantity | None = None
    notes: list[str] = field(default_factory=list)
    # How many of the comparison's first columns get a paired difference.
    compared: int = 2
    # The metrics that owe nothing to test data, so that a search may use them. By default, all.
    searchable: list[str] | None = None
    # A KL and a reward to draw against each other, beside the runs' optimal frontier.
    trade_off: tuple[Quantity, Quantity] | None = None

    @property
    def own_objective(self) -> Objective:
        return Objective(self.objective.label, self.objective.metric, self.minimise)

    def joined(self, other: "Layout") -> "Layout":
        """With the other's tables and columns too. Published values stay only if both have them."""
        panels = list(self.panels)
        for panel in other.panels:
            if panel.metric not in [each.metric for each in panels]:
                is_taken = panel.name in [each.name for each in panels]
                panels.append(
                    replace(panel, name=f"{panel.name}_{len(panels)}") if is_taken else panel
                )
        return replace(
            self,
            ratios=[x if x in other.ratios else replace(x, published={}) for x in self.ratios],
            panels=panels,
            league=list(dict.fromkeys([*self.league, *other.league])),
            notes=[note for note in self.notes if note in other.notes],
            searchable=self.searchable
            and [x for x in self.searchable if x in (other.searchable or self.searchable)],
        )
