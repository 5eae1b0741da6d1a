"""Sequential Monte Carlo, against enumeration."""

import math

import pytest
import torch

from gamrl_ray.errors import UserError
from gamrl_ray.inference.smc import Smc
from tests.support.enumeration import shares, total_variation
from tests.support.twists import ENERGY, PRIOR, SPACE, random_twist, tilted

LOG_Z, TARGET = float(ENERGY(SPACE).logsumexp(0)), ENERGY(SPACE).softmax(0)


def resampling():
    """A poor ψ, so that many runs resample."""
    policy = random_twist().copy()
    policy.is_calibrated = True
    return policy


@pytest.fixture(params=[lambda: PRIOR, resampling], ids=["whole sequences", "resampling"])
def policy(request):
    return request.param()


@pytest.mark.parametrize("required", [(), ("ends:0",)])
def test_z_is_unbiased(policy, required, generator):
    energy, _ = tilted(PRIOR, {"contains:101": 1.5}, required)
    ratios = (
        Smc(energy, policy, 4).run(40_000, generator).log_z - energy(SPACE).logsumexp(0)
    ).exp()
    error = float(ratios.std()) / 200
    assert abs(float(ratios.mean()) - 1) < 4 * error < 0.06


def test_runs_do_resample(generator):
    policy = resampling()
    found = Smc(ENERGY, policy, 8).run(200, generator)
    plain = (ENERGY(found.batch) - policy.log_prob(found.batch)).view(200, 8)
    assert 20 < ((found.log_weights - plain).abs().amax(1) > 1e-3).sum() < 200


def test_errors_fall_with_the_particles(policy, generator):
    errors, distances = [], []
    for particles in (1, 6, 36):
        batch, log_z = Smc(ENERGY, policy, particles).sample(5000, generator)
        errors.append(float((log_z - LOG_Z).square().mean().sqrt()))
        distances.append(total_variation(shares(batch, SPACE), TARGET))
    assert errors[0] > 1.5 * errors[1] > 3 * errors[2]
    assert distances[0] > distances[1] > distances[2] and distances[2] < 0.08


def test_the_bounds_hold_and_close(policy, generator):
    exact, gaps = SPACE[torch.multinomial(TARGET, 4000, True, generator=generator)], []
    for particles in (1, 4, 32):
        lower, upper = Smc(ENERGY, policy, particles).bounds(exact, generator)
        assert lower.mean() < LOG_Z < upper.mean()
        # With a particle held to a sample of p, it is 1/Z that is unbiased.
        inverse = (LOG_Z - upper).exp()
        assert abs(inverse.mean() - 1) < 4 * inverse.std() / math.sqrt(len(inverse))
        gaps.append(float(upper.mean() - lower.mean()))
    assert gaps[0] > 1.5 * gaps[1] > 4 * gaps[2]


def test_it_refuses_no_particles_and_gives_up_without_weight(generator):
    with pytest.raises(UserError, match="--particles must be from 1"):
        Smc(ENERGY, PRIOR, 0)
    with pytest.raises(UserError, match=r"none of .* particles"):
        Smc(lambda batch: ENERGY(batch) - math.inf, PRIOR, 1000).sample(1, generator)
