"""The quantities and curves of every task that matches a distribution."""

from gamrl_ray.results.layout import Layout, Panel, Quantity, Ratio

VALIDATION_CE = Quantity("validation CE", "ce_validation")
TARGET_CE = Quantity("CE(p, π)", "ce_target")
KL = Quantity("KL(p‖π)", "kl")
KL_COLUMNS = [KL, Quantity("KL against its own target", "kl_own_target")]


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
    return Layout(
        objective=objective,
        minimise=True,
        size_label=size_label,
        ratios=ratios,
        panels=panels,
        league=[*comparison, Quantity("distinct samples", "distinct"), evaluations, seconds],
        baseline="dpg_off",
        curves=[*curves, KL, Quantity("ESS", "ess"), swaps, evaluations],
        efficiency=(evaluations, KL),
        events=swaps,
        notes=notes,
    )
