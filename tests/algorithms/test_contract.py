"""What every algorithm that matches a distribution must do."""

import math
from dataclasses import replace

import pytest
import torch

from gamrl_ray import check
from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.contracts.algorithms import LONG, NOISE, SHORT, SPACE, hard, ready, soft
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.target import Target
from gamrl_ray.errors import UserError
from gamrl_ray.models.network import Architecture
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.training.monitor import Monitor
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.training import Training
from tests.support.enumeration import exact_pool, kl, total_variation

MATCHERS = [name for name in ALGORITHMS if name not in ("reinforce", "distill_cyclic", "grpo")]
NEED_POSITIVE = ["f_dpg_reverse_kl", "trajectory_balance", "log_variance", "ppo", "rloo"]


def trained(algorithm, energy, schedule, validation=None):
    training = ready(algorithm, energy, schedule, validation=validation)
    algorithm.train(training)
    return training


def distribution(training):
    return training.average.log_prob(SPACE).exp()


# The other divergences share f_dpg's code, and test_gradients.py checks each one's gradient.
@pytest.mark.parametrize("name", [*(x for x in MATCHERS if "f_dpg_" not in x), "reinforce"])
def test_the_contract(name):
    assert total_variation(NOISE.log_prob(SPACE).exp(), soft(SPACE).softmax(0)) > 0.3
    assert len(check(name)) == (4 if name in MATCHERS else 2)


@pytest.mark.parametrize("name", NEED_POSITIVE)
def test_a_need_for_positive_energies_is_stated_and_enforced(name):
    with pytest.raises(UserError, match="needs P"):
        ALGORITHMS[name].check(Traits(bounded=True, positive=False, fitted_to_data=True))
    with pytest.raises(UserError, match="needs P"):
        trained(ALGORITHMS[name], hard, SHORT)


@pytest.mark.parametrize("name", ["dpg_off", "dpg_on", "reinforce", "dpg_baseline", "f_dpg"])
def test_batches_without_weight_are_skipped_and_counted(name):
    training = trained(ALGORITHMS[name], lambda x: soft(x) - math.inf, SHORT)
    assert (training.state.progress.updates, training.state.progress.skipped) == (0, 30)
    assert torch.equal(distribution(training), NOISE.log_prob(SPACE).exp())


@pytest.mark.parametrize("name", [x for x in MATCHERS if "copy" in ALGORITHMS[x].policies])
def test_a_run_that_wrecks_its_policy_goes_back_to_the_best(name):
    def near_noise(batch):
        return NOISE.log_prob(batch) + 0.01 * soft(batch)

    algorithm = replace(ALGORITHMS[name], lr=0.2)
    training, target = trained(algorithm, near_noise, SHORT), near_noise(SPACE).softmax(0)
    assert algorithm.aims_at_target and kl(target, distribution(training)) > 3e-4
    summary = training.monitor.return_to_best(training.state)
    assert kl(target, distribution(training)) < 1e-4
    assert summary["kl"] < 1e-4 and summary["best_step"] == 0


def test_reinforce_collapses():
    assert distribution(trained(ALGORITHMS["reinforce"], soft, LONG)).topk(4)[0].sum() > 0.95


@pytest.mark.parametrize(
    ("schedule", "swaps"),
    [
        ({"swap_test": "always"}, 3),
        ({"swap_test": "always", "swap_interval": 2}, 1),
        ({"swap_test": "never"}, 0),
        ({"swap_test": "kl", "swap_margin": 0}, 3),
        ({"swap_test": "kl", "swap_margin": 5}, 0),
        ({"swap_test": "validation"}, 0),
    ],
)
def test_the_swap_schedule(schedule, swaps):
    # The empty sequence is far likelier under the noise than under p.
    algorithm = replace(ALGORITHMS["dpg_off"], lr=3e-3, **schedule)
    assert trained(algorithm, soft, SHORT, validation=SPACE[:1]).state.progress.swaps == swaps


def test_the_critic_learns_the_mass_of_each_prefix():
    algorithm = replace(ALGORITHMS["dpg_actor_critic"], swap_test="never")
    training = Training(
        Problem(Target(NOISE, energy=hard), NOISE, exact_pool(hard, SPACE)), LONG, 0.02, 0
    )
    algorithm.run(training)
    critic = training.state.loss.critic
    inputs, targets, _ = SPACE.teacher_forcing()
    with torch.no_grad():
        log_proposal = NOISE.next_log_probs(inputs).gather(1, targets[:, None])[:, 0].cumsum(0)
        masses = (log_proposal + critic.logits(inputs).gather(1, targets[:, None])[:, 0]).exp()
    rows, target = SPACE.rows(), hard(SPACE).softmax(0).tolist()
    for number, prefix in enumerate(rows[1:], 1):
        exact = sum(p for row, p in zip(rows, target, strict=True) if row[: len(prefix)] == prefix)
        assert float(masses[len(prefix) - 1, number]) == pytest.approx(exact, abs=0.03)


def test_a_rare_target_is_reached_through_easier_energies(generator):
    process = MotifProcess("1001011100010110", 17)
    noise = Lstm(2, 17, Architecture(), 0).make_white_noise(17, 17)
    schedule, curve = Schedule(max_updates=800, round_updates=10, max_draws=4000), []
    problem = Problem(Target(noise, energy=process.log_prob, path=process.softened), noise, None)
    training = Training(problem, schedule, 0.02, 0, Monitor(problem, curve.append))
    replace(ALGORITHMS["dpg_off"], swap_test="always").train(training)
    betas = [point["beta"] for point in curve if "beta" in point]
    assert len(betas) > 2 and betas == sorted(betas) and not training.state.progress.annealing
    assert process.has_motif(training.average.sample(1000, generator)).double().mean() > 0.9
