from dataclasses import replace

import numpy as np
import pytest
import torch

from gamrl_ray.energy.fitting import GamFitter
from gamrl_ray.energy.moments import FeatureCounts, solve_for
from gamrl_ray.energy.target import Target, Term
from gamrl_ray.errors import UserError
from gamrl_ray.features.feature import Feature
from gamrl_ray.features.specs import parse_feature
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.seeding import stream
from tests.support.enumeration import BITS, SMALL, every_sequence

SPACE = every_sequence(2, 8)
PRIOR = Lstm(2, 8, SMALL, 0).make_white_noise(4, 8)


def fitter(targets, **settings):
    terms = [Term(spec, parse_feature(spec, BITS), 0.0) for spec in targets]
    terms += [Term("required", feature) for feature in settings.pop("required", ())]
    return GamFitter(tuple(terms), tuple(targets.values()), **{"max_draws": 200_000} | settings)


def weights_of(target):
    return [*target.weights.values()]


def exact_moments(gam):
    return (gam(SPACE).softmax(0) @ gam.weighted_values(SPACE)).tolist()


@pytest.mark.parametrize("estimator", ["snis", "rejection"])
def test_it_recovers_known_weights_and_z(estimator, generator):
    specs, weights = ["contains:101", "starts:1", "fraction:0"], (1.2, -0.7, 1.0)
    truth = Target(PRIOR, fitter(dict.fromkeys(specs, 0)).terms).with_weights(weights)
    targets = dict(zip(specs, exact_moments(truth), strict=True))
    fit = fitter(targets, estimator=estimator, target_ess=60_000).fit(PRIOR, generator)
    assert weights_of(fit.target) == pytest.approx(weights, abs=0.06)
    assert fit.log_z == pytest.approx(float(fit.target(SPACE).logsumexp(0)), abs=0.01)
    assert fit.target.log_tilt(SPACE).max() <= fit.target.log_bound(8) + 1e-9
    assert not fit.warnings


def test_a_feature_that_is_constant_on_the_data_gets_a_large_finite_weight(generator):
    gam = fitter({"not:contains:10110": 0.0}).fit(PRIOR, generator).target
    assert -15 < weights_of(gam)[0] < -9
    assert exact_moments(gam)[0] < 1e-3


def test_a_hard_requirement_leaves_no_mass_elsewhere(generator):
    required = (parse_feature("ends:11", BITS),)
    gam = fitter({"starts:1": 0.8}, required=required).fit(PRIOR, generator).target
    allowed = torch.tensor([text.endswith("11") for text in BITS.decode(SPACE)])
    assert torch.equal(gam(SPACE).isfinite(), allowed)
    assert exact_moments(gam) == pytest.approx([0.8], abs=0.02)


def test_an_impossible_requirement_is_refused(generator):
    required = (parse_feature("contains:" + "1" * 9, BITS),)
    with pytest.raises(UserError, match="meets the hard requirements"):
        fitter({}, required=required).fit(PRIOR, generator)


def test_a_feature_that_the_prior_never_shows_is_left_out_and_named(generator):
    fit = fitter({"contains:" + "1" * 9: 0.5, "starts:1": 0.7}).fit(PRIOR, generator)
    assert "never produces contains:111111111" in fit.warnings["contains:111111111"]
    assert weights_of(fit.target)[0] == 0
    assert exact_moments(fit.target)[1] == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("targets", [{"length": 20.0}, {"starts:1": 0.9, "starts:0": 0.9}])
def test_a_target_that_cannot_be_met_is_named(targets, generator):
    assert "cannot be met" in fitter(targets).fit(PRIOR, generator).warnings.popitem()[1]


@pytest.mark.parametrize("estimator", ["snis", "rejection"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (1e-12, 0), (-1e9, 0), (1, 1e6)])
@pytest.mark.parametrize("spec", ["ends:111", "fraction:1"])
def test_the_gam_does_not_depend_on_a_features_scale(spec, scale, shift, estimator):
    def fit(scale, shift):
        plain = parse_feature(spec, BITS)
        feature = Feature(lambda batch: scale * plain.measure(batch).double() + shift, span=None)
        fitter = GamFitter((Term("f", feature, 0.0),), (0.6 * scale + shift,), estimator=estimator)
        return fitter.fit(PRIOR, stream(0, "test"))

    scaled = fit(scale, shift)
    assert weights_of(scaled.target)[0] * scale == pytest.approx(
        weights_of(fit(1, 0).target)[0], rel=5e-3
    )
    assert not scaled.warnings


@pytest.mark.parametrize(("scale", "target"), [(1e-3, 5e-4), (1, 4e-3)])
def test_a_small_target_that_is_asked_for_and_missed_is_named(scale, target, generator):
    never = Feature(lambda batch: scale * (batch.lengths > 8).double(), span=None)
    fitter = GamFitter((Term("f", never, 0.0),), (target,), max_draws=20_000, asked=frozenset("f"))
    assert "never produces f" in fitter.fit(PRIOR, generator).warnings["f"]


def test_validation_data_tames_a_feature_that_is_constant_by_chance(generator):
    plain = fitter({"starts:1": 1.0})
    careful = replace(plain, ridge_data=PRIOR.sample(200, generator))
    assert weights_of(plain.fit(PRIOR, generator).target)[0] > 8
    assert weights_of(careful.fit(PRIOR, generator).target)[0] < 0.5


def test_a_tally_has_the_effective_size_and_z_of_its_samples():
    counts = FeatureCounts.empty(1).extended(np.array([[0.0], [1.0], [0.0]]), draws=6)
    weights = np.log([2.0])
    assert (counts.ess(weights), counts.log_z(weights)) == pytest.approx((16 / 6, np.log(4 / 6)))


def test_each_context_has_its_own_z():
    """A flag comes up at odds of 1 in one context and 1/9 in the other, so λ = log 3 gives 1/2."""
    flags, counts = np.array([[0.0], [1.0], [0.0], [1.0]]), np.array([500.0, 500, 9, 1])
    samples = FeatureCounts(flags, counts, contexts=np.array([0, 0, 7, 7]))
    assert solve_for(samples, np.array([0.5])) == pytest.approx(np.log(3), abs=1e-3)
