"""The quantities and curves of every task that matches a distribution."""

from gamrl_ray.results.layout import Layout, Panel, Quantity, Ratio

VALIDATION_CE = Quantity("validation CE", "ce_validation")
TARGET_CE = Quantity("CE(p, π)", "ce_target")
KL = Quantity("KL(p‖π)", "kl")
KL_COLUMNS = [
    KL,
    Quantity("KL against its own target", "kl_own_target"),
]  # Of the policy's own samples and of training, in which test data has no part.
SEARCHABLE = str.split(
    "kl tvd kl_from_prior ce_target ess distinct updates swaps energy_evaluations train_seconds"
)


def layout(
    objective: Quantity,
    size_label: str,
    ratios: list[Ratio],
    panels: list[Panel],
    comparison: list[Quantity],
    notes: list[str],
    curves: tuple[Quantity, ...] = (),
) -> Layout:
    """A task's own tables, with the curves and costs that every such task has."""
    evaluations = Quantity("energy evaluations", "energy_evaluations")
    swaps, seconds = Quantity("swaps", "swaps"), Quantity("seconds", "train_seconds")
    details = (
        Quantity("standard error of a run's KL", "kl_error"),
        Quantity("automaton states", "automaton_states"),
    )
    return Layout(
        objective=objective,
        minimise=True,
        size_label=size_label,
        ratios=ratios,
        panels=panels,
        league=[
            *comparison,
            Quantity("distinct samples", "distinct"),
            evaluations,
            seconds,
            *details,
        ],
        baseline="dpg_off",
        curves=[*curves, KL, Quantity("ESS", "ess"), swaps, evaluations],
        efficiency=(evaluations, KL),
        events=swaps,
        notes=notes,
        searchable=[
            *(objective.metric, *(each.metric for each in curves), *SEARCHABLE),
            *(x.metric for x in panels if x.metric.startswith("moment_policy:")),
        ],
    )


def layout_without_data(features: tuple[str, ...] = ()) -> Layout:
    """For an energy that is given, where a size is the policy's number of units."""
    moments = [Quantity(spec, f"moment_policy:{spec}") for spec in features]
    return layout(
        objective=TARGET_CE,
        size_label="units",
        ratios=[],
        panels=[Panel("kl", "KL from p", "kl", {"first proposal": "kl_prior"})]
        + [Panel.of_moments(number, spec, "energy") for number, spec in enumerate(features)],
        comparison=[KL, Quantity("total variation", "tvd"), Quantity("log Z", "log_z"), *moments],
        notes=["KL is in nats a sequence."],
    )
