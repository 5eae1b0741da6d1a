"""The motif study's presets, features and published figures."""

import math
from dataclasses import dataclass
from typing import Literal

from gamrl_ray.models.network import Architecture
from gamrl_ray.training.schedule import Schedule

PresetName = Literal["compact", "paper", "scarce", "smoke"]
PUBLISHED_SIZES = (500, 1000, 5000, 10_000, 20_000)
PUBLISHED_FEATURES = ("m", "d0", "d1", "d2", "d3")
PUBLISHED_RATIOS = {
    "ce_dpg_over_distill": (1.008, 1.014, 1.019, 1.014, 1.004),
    "freq_dpg_over_distill": (1.252, 1.102, 1.21, 1.067, 1.023),
    "ce_dpg_over_prior": (0.76, 0.762, 0.865, 0.968, 1.0),
    "ce_dpg_over_entropy": (1.18, 1.178, 1.059, 1.023, 1.006),
    "freq_dpg_over_prior": (281.51, 240.40, 34.73, 2.17, 1.03),
}


@dataclass(frozen=True)
class Preset:
    architecture: Architecture = Architecture()
    sizes: tuple[int, ...] = PUBLISHED_SIZES
    schedule: Schedule = Schedule()
    # The exact energy starts from white noise, and has much further to go.
    exact_schedule: Schedule = Schedule(max_updates=20_000, patience=6, tolerance=0.003, decays=2)
    twisted_schedule: Schedule = Schedule(
        max_updates=1400,
        round_updates=100,
        target_ess=3200,
        max_draws=15_000,
        linear_decay=True,
        decaying_share=0.7,
        shortened_below_kl=0.25,
        enough_kl=3e-4,
    )
    prior_epochs: int = 99
    # From this size on, the published schedule converges too, and only takes longer to.
    converges_from: float = math.inf
    converged_updates: int = 4000
    test_size: int = 5000
    frequency_samples: int = 200_000
    # For the samples that fit λ, and for those that estimate Z.
    target_ess: int = 5000
    max_draws: int = 1_000_000


_PAPER = Schedule(max_updates=3000, batch_size=128, target_ess=2400, patience=3, tolerance=0.02)
_SMOKE = Schedule(max_updates=30, round_updates=10, target_ess=200, max_draws=4000)
PRESETS: dict[PresetName, Preset] = {
    "compact": Preset(schedule=Schedule(warm_up_until_kl=0.15), converges_from=5000),
    "paper": Preset(
        Architecture(hidden=200, layers=2, dropout=0.2, positional=False),
        schedule=_PAPER,
        exact_schedule=_PAPER,
        converged_updates=0,
        target_ess=300,
        max_draws=300_000,
    ),
    "scarce": Preset(
        sizes=(20, 50, 100, 200, 500),
        schedule=Schedule(max_updates=4000, patience=10, tolerance=0.001, decays=2),
        target_ess=1000,
        max_draws=1_500_000,
    ),
    "smoke": Preset(
        Architecture(hidden=16, embedding=8),
        sizes=(50, 100),
        schedule=_SMOKE,
        exact_schedule=_SMOKE,
        twisted_schedule=_SMOKE,
        prior_epochs=5,
        converged_updates=10,
        test_size=500,
        frequency_samples=5000,
        target_ess=200,
        max_draws=24_000,
    ),
}


def feature_specs(motif: str) -> dict[str, str]:
    """As published, a pattern's feature is 0 when it is present."""

    def absent(pattern: str, length: int) -> str:
        return "not:contains:" + (pattern * length)[: max(length, 1)]

    n = len(motif)
    return {
        "m": absent(motif, n),
        "d0": "not:starts:1",
        "d1": absent("10101", n),
        "d2": absent("1001001", n + 2),
        "d3": absent("00110011", max(n // 2, 1)),
        "m_then_0": absent(motif + "0", n + 1),
        "m_half": absent(motif, max(n // 2, 1)),
        "length": "length",
        "length_squared": "length_squared",
    }


def validation_size(size: int, preset: PresetName) -> int:
    return size if preset == "scarce" else min(max(min(size, 500), size // 4), 2000)
