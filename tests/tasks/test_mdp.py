import json
import math

import numpy as np
import pytest
from scipy.special import softmax

from gamrl_ray import MdpTask, UserError, train
from gamrl_ray.tasks.mdp.algorithms import ActorCritic
from gamrl_ray.tasks.mdp.analysis import Analysis, optimal_gain
from gamrl_ray.tasks.mdp.model import Mdp, access_control, random_mdp, read_mdp, river_swim


def random_logits(mdp, seed):
    return np.random.default_rng(seed).normal(size=mdp.rewards.shape)


def test_access_control_has_its_reference_gains():
    mdp = access_control()
    assert optimal_gain(mdp) == pytest.approx(2.747642, abs=1e-6)
    assert Analysis(mdp, np.tile([0.0, 1.0], (44, 1))).gain == pytest.approx(2.181413, abs=1e-6)


def test_the_optimum_is_right_to_twelve_digits():
    mdp, policy = access_control(), np.full((44, 2), 0.5)
    for _ in range(10):  # policy iteration
        policy = np.eye(2)[Analysis(mdp, policy).advantages.argmax(1)]
    assert optimal_gain(mdp) == pytest.approx(Analysis(mdp, policy).gain, abs=1e-11, rel=0)


@pytest.mark.parametrize("mdp", [river_swim(), random_mdp(5, 3, 0), random_mdp(4, 2, 1)])
def test_the_optimum_is_the_best_deterministic_policys_gain(mdp):
    states, actions = mdp.rewards.shape
    choices = np.ndindex(*[actions] * states)
    policies = (np.eye(actions)[list(choice)] + 1e-11 for choice in choices)
    best = max(Analysis(mdp, x / x.sum(1, keepdims=True)).gain for x in policies)
    assert optimal_gain(mdp) == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_gradient_advantages_and_bounds_on_random_mdps(seed):
    mdp = random_mdp(5, 3, seed)
    logits = random_logits(mdp, seed)
    analysis = Analysis(mdp, softmax(logits, 1))
    for index, step in zip(np.ndindex(5, 3), 1e-5 * np.eye(15).reshape(15, 5, 3), strict=True):
        up, down = (Analysis(mdp, softmax(logits + x, 1)).gain for x in (step, -step))
        assert analysis.gradient[index] == pytest.approx((up - down) / 2e-5, abs=1e-8)

    total, ahead = mdp.rewards - analysis.gain, mdp.transitions
    for _ in range(300):
        total = total + ahead @ (analysis.policy * mdp.rewards).sum(1) - analysis.gain
        ahead = ahead @ analysis.chain
    assert analysis.advantages == pytest.approx(total)
    assert abs(total).max() <= analysis.advantage_bound < math.inf


def test_the_textbook_bound_is_one_step_short():
    mdp = Mdp(np.array([[[1.0, 0], [0, 1]], [[1, 0], [1, 0]]]), np.array([[0.0, 1], [1, 1]]))
    analysis = Analysis(mdp, np.array([[0.99, 0.01], [0.5, 0.5]]))
    assert analysis.mixing == pytest.approx(0.0198, abs=1e-4)
    assert analysis.textbook_bound == pytest.approx(1.02, abs=0.005)
    assert analysis.advantages[0, 1] == pytest.approx(1.95, abs=0.005)
    assert analysis.advantages[0, 1] < analysis.advantage_bound


def test_a_periodic_chain_has_a_gain_and_no_bounds():
    mdp = Mdp(np.array([[[0.0, 1]], [[1, 0]]]), np.array([[0.0], [1]]))
    analysis = Analysis(mdp, np.ones((2, 1)))
    assert (analysis.gain, analysis.mixing, analysis.advantage_bound) == (0.5, None, math.inf)


def test_the_sampled_gradient_has_the_exact_one_as_its_mean():
    mdp = random_mdp(4, 2, 0)
    policy = softmax(random_logits(mdp, 0), 1)
    estimator = ActorCritic().estimator(mdp, np.random.default_rng(0))
    mean = np.mean([estimator(policy) for _ in range(1500)][300:], 0)
    assert mean == pytest.approx(Analysis(mdp, policy).gradient, abs=1e-3)


@pytest.mark.parametrize(("algorithm", "gap"), [("exact_gradient", 0.005), ("actor_critic", 0.02)])
def test_training_nears_the_optimum(algorithm, gap):
    gain = train(MdpTask("access-control"), algorithm=algorithm, size=2000).metrics["gain"]
    assert 2.747642 * (1 - gap) < gain < 2.747643


@pytest.mark.parametrize(
    ("transitions", "message"),
    [
        ([[[0.5, 0.4]], [[0, 1]]], "state 0, action 0 sum to 0.9"),
        ([[[1.5, -0.5]], [[0, 1]]], "negative"),
        ([[[1, 0]], [[0, 1]]], "no unique stationary distribution"),
        ([[[1, 0]], [[1]]], "regular arrays"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, transitions, message):
    path = tmp_path / "mdp.json"
    path.write_text(json.dumps({"transitions": transitions, "rewards": [[0], [1]]}))
    with pytest.raises(UserError, match=message):
        read_mdp(str(path))
