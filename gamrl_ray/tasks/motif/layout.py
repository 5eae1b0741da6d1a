"""The motif study's tables."""

import math

from gamrl_ray.results.layout import Layout, Panel, Quantity, Ratio
from gamrl_ray.tasks.matching.layout import KL_COLUMNS, layout
from gamrl_ray.tasks.motif.presets import PUBLISHED_RATIOS, PUBLISHED_SIZES

FREQUENCY = Quantity("motif frequency", "freq_policy")
DPG_CE, DPG_FREQUENCY = ("dpg_off", "ce_policy"), ("dpg_off", "freq_policy")
RATIOS = {
    "ce_dpg_over_distill": ("CE dpg / distill", DPG_CE, ("distill", "ce_policy")),
    "freq_dpg_over_distill": ("freq dpg / distill", DPG_FREQUENCY, ("distill", "freq_policy")),
    "ce_dpg_over_prior": ("CE dpg / r", DPG_CE, (None, "ce_prior")),
    "ce_dpg_over_entropy": ("CE dpg / H", DPG_CE, (None, "entropy")),
    "freq_dpg_over_prior": ("freq dpg / r", DPG_FREQUENCY, (None, "freq_prior")),
}
UNITS = "CE is in nats a token, the end token included, and H is the true process's entropy."
PUBLISHED = (
    "Published values are from Parshakova, Andreoli and Dymetman (2019), averaged "
    "over three motifs with a 2 × 200 LSTM. Their freq dpg / distill compares gains over r, where "
    "ours is the plain ratio. Ratios against r depend on how long r is trained."
)


def motif_layout(
    objective: Quantity, models: dict[str, str], beside_published: bool, converges_from: float
) -> Layout:
    """`models` labels the references, by the suffix of their metrics."""
    notes = [UNITS, PUBLISHED] if beside_published else [UNITS]
    if converges_from < math.inf:
        notes.append(f"From |D| = {converges_from:,} on, r itself is trained to convergence.")

    def published(name: str) -> dict[str, float]:
        values = zip(map(str, PUBLISHED_SIZES), PUBLISHED_RATIOS[name], strict=True)
        return dict(values) if beside_published else {}

    def references(prefix: str) -> dict[str, str]:
        return {label: f"{prefix}_{suffix}" for suffix, label in models.items()}

    return layout(
        objective=objective,
        size_label="|D|",
        ratios=[Ratio(name, *sides, published(name)) for name, sides in RATIOS.items()],
        panels=[
            Panel("ce", "Test CE", "ce_policy", {"truth": "entropy"} | references("ce")),
            Panel(
                "frequency",
                "Motif frequency",
                "freq_policy",
                {"truth": "freq_truth"} | references("freq"),
            ),
        ],
        comparison=[Quantity("CE / H", "ce_policy", "entropy"), *KL_COLUMNS, FREQUENCY],
        curves=(FREQUENCY,),
        notes=notes,
    )
