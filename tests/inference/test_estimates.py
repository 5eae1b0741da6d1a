import math

import pytest
import torch

from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.target import Target
from gamrl_ray.evaluation.assessment import assess_policy
from gamrl_ray.evaluation.metrics import Evaluation
from gamrl_ray.inference.pool import Pool, draw_until, effective_size, resample
from gamrl_ray.inference.quasi_rejection import Pilot, QuasiRejection
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.training.problem import Problem
from tests.support.enumeration import (
    SMALL,
    every_sequence,
    exact_pool,
    kl,
    random_network,
    shares,
    total_variation,
)

SPACE = every_sequence(2, 6)
NOISE = Lstm(2, 6, SMALL, 0).make_white_noise(0, 6)
POLICY = random_network()
PI = POLICY.log_prob(SPACE).exp()


def energy(batch):
    """With some sequences ruled out, and a Z that float64 cannot hold."""
    ones = (batch.tokens == 1).sum(1).double()
    return (1000 + 0.8 * ones - 0.5 * batch.lengths).masked_fill(ones == 2, -math.inf)


LOG_Z, P = float(energy(SPACE).logsumexp(0)), energy(SPACE).softmax(0)


def cover(kind, generator):
    if kind == "joined":
        reference = Reference.draw(energy, NOISE, 5000, 10**6, generator, min_draws=100_000)
        return reference.joined(POLICY, Pool.draw(energy, POLICY, 50_000, generator))[0]
    pool = Pool.draw(energy, NOISE, 200_000, generator)
    return pool.thinned_to(30_000, generator) if kind == "thinned" else pool


@pytest.mark.parametrize("kind", ["plain", "thinned", "joined"])
def test_estimates_agree_with_enumeration(kind, generator):
    pool = cover(kind, generator)
    scores = POLICY.log_prob(pool.batch)
    assert pool.log_z == pytest.approx(LOG_Z, abs=0.02)
    assert pool.kl(scores) == pytest.approx(kl(P, PI), abs=0.03)
    assert pool.total_variation(scores) == pytest.approx(total_variation(P, PI), abs=0.01)
    per_token = float(-P @ PI.log() / (P @ (SPACE.lengths + 1.0).double()))
    assert pool.cross_entropy(scores) == pytest.approx(per_token, abs=0.01)


def test_a_perfect_policy_has_no_divergence_however_few_the_samples(generator):
    def own_energy(batch):
        return POLICY.log_prob(batch) + 7

    reference = Reference.draw(own_energy, NOISE, 50, 200, generator, min_draws=200)
    pool, scores = reference.joined(POLICY, Pool.draw(own_energy, POLICY, 50, generator))
    assert (pool.kl(scores), pool.log_z) == pytest.approx((0, 7), abs=1e-5)


def test_the_error_of_log_z_is_its_spread_over_repeats(generator):
    pools = [Pool.draw(energy, NOISE, 2000, generator) for _ in range(200)]
    spread = float(torch.tensor([pool.log_z - LOG_Z for pool in pools]).std())
    assert sum(pool.log_z_error for pool in pools) / 200 == pytest.approx(spread, rel=0.15)


def test_thinning_keeps_the_total_weight(generator):
    pool = Pool.draw(energy, NOISE, 20_000, generator)
    for _ in range(20):
        assert pool.thinned_to(500, generator).log_z == pytest.approx(pool.log_z, abs=2.1e-3)


def test_the_validation_sample_is_of_p_and_shares_no_draw_with_the_reference(generator):
    long_noise = Lstm(2, 50, SMALL, 0).make_white_noise(50, 50)

    def tilted(batch):
        return 1.0 * batch.tokens[:, 0].double()

    reference = Reference.draw(tilted, long_noise, 5000, 10**5, generator, 0)
    steering = reference.validation_sample(tilted, 50, generator)
    assert not {*map(tuple, steering.batch.rows())} & {*map(tuple, reference.pool.batch.rows())}
    assert steering.log_z == pytest.approx(49 * math.log(2) + math.log1p(math.e), abs=0.03)


def test_a_policys_figures_agree_with_enumeration(generator):
    reference = Reference.draw(energy, NOISE, 5000, 10**6, generator, 0)
    evaluation = Evaluation(
        Problem(Target(NOISE, energy=energy), NOISE, None), [reference], data=SPACE[:3]
    )
    found = assess_policy(evaluation, POLICY, generator)
    metrics, warnings = found.metrics, found.warnings
    assert metrics["copied"] == pytest.approx(float(PI[:3].sum()), abs=0.02)
    assert 5000 * metrics["distinct"] == pytest.approx(float((1 - (1 - PI) ** 5000).sum()), abs=10)
    assert metrics["kl"] == pytest.approx(kl(P, PI), rel=0.05)
    assert metrics["kl_from_prior"] == pytest.approx(kl(PI, NOISE.log_prob(SPACE).exp()), rel=0.05)
    assert float(warnings[0].partition("%")[0]) == pytest.approx(100 * PI[P == 0].sum(), abs=2)


def test_effective_size():
    assert effective_size(torch.tensor([1.0, 1, 2, 0]).log() + 50) == pytest.approx(16 / 6, 1e-4)
    assert effective_size(torch.zeros(3).log()) == 0


def test_a_round_is_sized_by_its_effective_size(generator):
    assert 500 <= draw_until(energy, NOISE, 500, 10**6, generator).ess < 700
    assert draw_until(energy, NOISE, 500, 900, generator).draws == 900


def test_resampling_gives_each_row_its_expected_count(generator):
    rows = resample(torch.tensor([0, 1, 0, 3, 0.0]).double(), 100, generator)
    assert torch.bincount(rows, minlength=5).tolist() == [0, 25, 0, 75, 0]


def test_a_collapsed_policy_scores_badly(generator):
    process, collapsed = MotifProcess("11", 6), Lstm(2, 6, SMALL, 0).make_white_noise(6, 6)
    collapsed.position_bias.data[:6, 2] = 12
    own = Pool.draw(process.log_prob, collapsed, 2000, generator)
    assert own.kl(own.log_proposal) == pytest.approx(0, abs=0.01), "its own samples are blind"

    reference = Reference.draw(process.log_prob, NOISE, 3000, 10**6, generator, 0)
    evaluation = Evaluation(
        Problem(Target(NOISE, energy=process.log_prob), NOISE, None), [reference]
    )
    metrics = assess_policy(evaluation, collapsed, generator).metrics
    exact = kl(process.log_prob(SPACE).exp(), collapsed.log_prob(SPACE).exp())
    assert exact > 20 and metrics["kl"] == pytest.approx(exact, rel=0.05)
    assert metrics["tvd"] > 0.95 and metrics["distinct"] < 0.01


def test_a_thin_reference_is_warned_of(generator):
    reference = Reference.draw(energy, NOISE, 20, 40, generator, 0)
    evaluation = Evaluation(Problem(Target(NOISE, energy=energy), NOISE, None), [reference])
    assert "too low to trust" in assess_policy(evaluation, POLICY, generator).warnings[0]


@pytest.mark.parametrize("beta", [0.5, 2, 10])
def test_quasi_rejection_agrees_with_enumeration(beta, generator):
    pilot = Pilot.of(exact_pool(energy, SPACE), PI.log(), torch.empty(len(SPACE), 0).double())
    sampler = QuasiRejection(energy, POLICY, pilot.at(math.log(beta) + LOG_Z), POLICY.max_length)
    kept = torch.minimum(P, beta * PI)
    assert sampler.threshold.acceptance == pytest.approx(float(kept.sum() / beta))
    assert sampler.threshold.total_variation == pytest.approx(total_variation(P, kept / kept.sum()))
    drawn = shares(sampler.sample(50_000, generator), SPACE)
    assert total_variation(drawn, kept / kept.sum()) < 0.025
