"""A proposal that has lost a part of p."""

import math

import pytest
import torch

from gamrl_ray.algorithms.dpg_off import DpgOff
from gamrl_ray.energy.target import Target
from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.seeding import stream
from gamrl_ray.training.blind_spot import BlindSpot
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.training import Training
from tests.support.enumeration import SMALL, every_sequence, exact_pool

SPACE = every_sequence(2, 4, shortest=4)
NOISE = Lstm(2, 4, SMALL, 0).make_white_noise(4, 4)
BLIND = NOISE.copy()
BLIND.position_bias.data[0, 2] = -12


def starts_with_one(batch):
    return batch.tokens[:, 0] == 1


def energy(batch):
    """A fifth of the mass is on strings that start with 1, and Z is 10."""
    return starts_with_one(batch).double() * math.log(1 / 4)


VALIDATION_SAMPLE = exact_pool(energy, SPACE)


def test_only_a_blind_proposal_has_a_blind_spot():
    assert not BlindSpot(NOISE, VALIDATION_SAMPLE).is_noticeable()
    spot = BlindSpot(BLIND, VALIDATION_SAMPLE)
    assert spot.is_noticeable()
    assert torch.equal(spot.covers(VALIDATION_SAMPLE), starts_with_one(SPACE))


def test_a_patched_pool_has_the_true_mass_and_moments():
    generator = stream(0, "test")
    own = Pool.draw(energy, BLIND, 2000, generator)
    assert own.log_z == pytest.approx(math.log(8), abs=1e-3)
    patched = BlindSpot(BLIND, VALIDATION_SAMPLE).patch(
        own, Pool.draw(energy, NOISE, 40_000, generator)
    )
    assert patched.log_z == pytest.approx(math.log(10), abs=5e-3)
    assert float(patched.expect(starts_with_one(patched.batch))) == pytest.approx(0.2, abs=5e-3)


def test_training_wins_a_lost_mode_back(monkeypatch):
    def share_after_training():
        # The first round is too short to mend the policy, which then becomes the proposal.
        schedule = Schedule(400, round_updates=2, target_ess=100, max_draws=400, patience=10)
        training = Training(
            Problem(Target(NOISE, energy=energy), BLIND, VALIDATION_SAMPLE), schedule, 0.05, seed=0
        )
        DpgOff(swap_test="always").train(training)
        return float(training.average.log_prob(SPACE).exp()[starts_with_one(SPACE)].sum())

    assert share_after_training() == pytest.approx(0.2, abs=0.03)
    monkeypatch.setattr(BlindSpot, "is_noticeable", lambda self: False)
    assert share_after_training() < 0.01
