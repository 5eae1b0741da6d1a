import numpy as np
import pytest
import torch

from gamrl_ray.evaluation.misses import Goals, Observed, energy_misses, policy_misses


def flags(share, scale=1.0):
    return {"f": Observed.of(scale * (torch.arange(5000) < 5000 * share).double())}


@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
@pytest.mark.parametrize(
    ("found", "target", "asked", "is_off"),
    [
        (0.47, 0.65, True, True),
        (0.19, 0.26, False, True),
        (0.63, 0.65, True, False),
        (0.001, 0.01, True, True),
        (0.001, 0.002, False, False),
        (0.99, 1.0, True, False),
        (0.9, 1.0, False, True),
    ],
)
def test_a_clear_miss_is_told_from_noise_at_any_scale(found, target, asked, is_off, scale):
    goals = Goals({"f": target * scale}, "f" if asked else ())
    assert bool(energy_misses(goals, flags(found, scale))) == is_off
    assert bool(policy_misses(goals, flags(target, scale), flags(found, scale))) == is_off


def test_a_feature_without_a_target_is_held_to_its_mean_under_p():
    values = np.random.default_rng(0).normal(size=(2, 5000))
    first, second = ({"f": Observed.of(torch.tensor(each))} for each in values)
    assert not policy_misses(Goals(), first, second)
    assert policy_misses(Goals(), first, {"f": Observed.of(torch.tensor(values[1] + 0.2))})
