"""Warnings that the GAM or a policy is clearly off a moment or a requirement."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from gamrl_ray.energy.moments import resolution

# Beyond three standard errors, a clear miss is this many standard deviations. Where a feature
# should be constant, or is a rare flag in the data, it is this share of the samples.
CLEAR_DEVIATIONS, CLEAR_SHARE = 0.05, 0.02


@dataclass(frozen=True)
class Goals:
    """What the energy was built to meet, by feature."""

    targets: Mapping[str, float] = field(default_factory=dict)
    # The targets that the user gave. The others are the data's moments.
    asked: Collection[str] = ()
    required: Collection[str] = ()
    # Those that the fit of λ has already warned of.
    unfitted: Collection[str] = ()


@dataclass(frozen=True)
class Observed:
    """One feature's values on a sample, with weights that sum to 1."""

    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None = None) -> "Observed":
        even = np.full(len(values), 1 / len(values))
        return cls(values.cpu().numpy(), even if weights is None else weights.cpu().numpy())

    @property
    def mean(self) -> float:
        """Rounding must not take a share past 1."""
        return float(np.clip(self.weights @ self.values, self.values.min(), self.values.max()))

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.weights * (self.values - self.mean)))

    def misses(self, target: float, others: np.ndarray, asked: bool, error: float = 0.0) -> bool:
        """`others` are more values of the feature, and `error` is the target's standard error."""
        seen = np.concatenate([self.values, others])
        # One value says nothing of a unit. A moment of the data is then taken for a rare flag's.
        unit = resolution(seen) or float(not asked)
        noise = 3 * math.hypot(self.error, error)
        is_strict = asked and seen.min() < target < seen.max()
        # A flag that no sample shows has a standard error of 0, and may yet come up.
        share = 5 * float(self.weights @ self.weights) if is_strict else CLEAR_SHARE
        deviation = math.sqrt(self.weights @ (self.values - self.mean) ** 2)
        allowed = noise + max(CLEAR_DEVIATIONS * deviation, share * unit) + 1e-9 * abs(target)
        return abs(self.mean - target) > allowed


def energy_misses(goals: Goals, under_p: Mapping[str, Observed]) -> list[str]:
    return [
        f"the GAM has a mean of {under_p[name].mean:.4g} for {name}, off its target of {target:.4g}"
        for name, target in goals.targets.items()
        if name not in goals.unfitted
        and under_p[name].misses(target, np.empty(0), name in goals.asked)
    ]


def policy_misses(
    goals: Goals, under_p: Mapping[str, Observed], under_policy: Mapping[str, Observed]
) -> list[str]:
    warnings = []
    for name, own in under_policy.items():
        if name in goals.required and (broken := (own.values == 0).mean()) > CLEAR_SHARE:
            warnings.append(f"{broken:.0%} of the policy's samples break the requirement {name}")
        if name in goals.required and name not in goals.targets:
            continue
        # A feature with no target should have the mean that it has under p.
        energy, has_target = under_p[name], name in goals.targets
        target, error = (goals.targets[name], 0.0) if has_target else (energy.mean, energy.error)
        if own.misses(target, energy.values, name in goals.asked, error):
            warnings.append(
                f"the policy has a mean of {own.mean:.4g} for {name}, off its target of "
                f"{target:.4g}: `gamrl sample --model target` gets closer"
            )
    return warnings


def misses_over_contexts(goals: Goals, metrics: Mapping[str, float]) -> list[str]:
    """The targets are means over all of training's contexts, and the errors allow for that."""
    warnings = []
    for source, label in {"ebm": "the GAM", "policy": "the policy"}.items():
        for spec, target in goals.targets.items():
            mean, error = (metrics[f"moment_{source}{x}:{spec}"] for x in ("", "_error"))
            if abs(mean - target) > 3 * error + CLEAR_SHARE * max(abs(target), 1):
                remark = ": KL is measured from that GAM, so it says nothing of this"
                warnings.append(
                    f"{label} has a mean of {mean:.4g} for {spec}, off its target of {target:.4g}"
                    + (remark if source == "ebm" else "")
                )
    return warnings
