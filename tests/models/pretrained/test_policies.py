"""Each policy on a tiny model, against enumeration."""

import math

import pytest
import torch
from torch.testing import assert_close

from gamrl_ray import LmTask
from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.inference.smc import Smc
from gamrl_ray.models.devices import GPU_BATCHING
from gamrl_ray.models.pretrained import classes
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.tuned import LmTuned
from gamrl_ray.sequences.batch import Batch, Context, Prompt
from gamrl_ray.training.loss import Minibatch
from tests.support.enumeration import assert_same_gradient, gradient, shares, total_variation
from tests.support.lm_space import LENGTH, SPACE, log_prior, shaken, stored_lm
from tests.support.tiny_lm import tiny_model

POLICIES = {
    "prior": lambda world: world.prior,
    "twisted": lambda world: shaken(world.twist(0)),
    "lora": lambda world: shaken(LmTuned(world.prior, 2, 0), 0.1),
    "copy": lambda world: shaken(LmTuned(world.prior, None, 0), 0.05),
}


@pytest.fixture(scope="module")
def world(tiny):
    """With clusters, as a real vocabulary has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(classes, "SINGLES", 2)
        patch.setattr(classes, "CLUSTERS", 2)
        found = stored_lm(LmTask(tiny, LENGTH, moment="contains:c=0.7"))
    assert len(found.prior.classes) < 8
    return found


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "bloom", "mamba"])
def test_prompts_of_unequal_length_get_the_models_own_probabilities(kind, tmp_path, generator):
    folder = tiny_model(tmp_path, kind)
    world = stored_lm(LmTask(folder, LENGTH, require="length"), 64)
    prompts = world.contexts([Prompt(""), Prompt("c ab cb")])
    prior = world.prior.given(prompts)
    assert prior.base.uses_cache == (kind != "mamba")
    assert prompts.inputs.rows() == [[3], [6, 5, 2, 6, 1]]
    exact = torch.stack([log_prior(folder, row) for row in prompts.inputs.rows()])
    assert_close(exact.logsumexp(1), torch.zeros(2).double(), atol=1e-5, rtol=0)
    index = torch.arange(2).repeat(len(SPACE))
    both = Batch(SPACE.tokens.repeat_interleave(2, 0), Context(prompts.inputs, index))
    assert_close(prior.log_prob(both), exact.T.flatten(), atol=1e-4, rtol=0)
    batch, scores = prior.sample_scored(300, generator)
    places = torch.tensor([SPACE.rows().index(row) for row in batch.rows()])
    assert_close(scores, exact[batch.context.index, places], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_samples_what_it_scores(world, name, generator):
    policy, many = POLICIES[name](world), 20_000
    exact = policy.log_prob(SPACE)
    assert float(exact.exp().sum()) == pytest.approx(1, abs=1e-4)
    assert (name == "prior") == (
        total_variation(exact.exp(), world.prior.log_prob(SPACE).exp()) < 0.05
    )
    batch, scores = policy.sample_scored(many, generator)
    assert_close(scores[:500], policy.log_prob(batch[:500]), atol=1e-4, rtol=0)
    expected = many * exact.exp()
    assert ((many * shares(batch, SPACE) - expected).abs() < 5 * expected.sqrt() + 3).all()


@pytest.mark.parametrize("name", ["twisted", "lora", "copy"])
def test_dpgs_gradient_is_that_of_kl(world, name):
    policy, target = POLICIES[name](world), world.target(SPACE).log_softmax(0)
    uniform = torch.full_like(target, -math.log(len(SPACE)))
    samples = Minibatch(SPACE, target, uniform, uniform, target)
    found = gradient(ALGORITHMS["dpg_baseline"].loss(samples, policy.score(SPACE), None), policy)
    assert_same_gradient(found, gradient(-(target.exp() * policy(SPACE)).sum(), policy), 1e-3)

    def kl_after(step):
        moved, start = policy.copy(), 0
        for each in moved.trainable_parameters():
            each.data += step * (found / found.norm())[
                start : (start := start + each.numel())
            ].view_as(each)
        return float(target.exp() @ (target - moved.log_prob(SPACE)))

    assert (kl_after(3e-3) - kl_after(-3e-3)) / 6e-3 == pytest.approx(float(found.norm()), rel=0.02)


@pytest.mark.parametrize("name", ["prior", "twisted", "resampling", "lora"])
def test_smc_is_unbiased_and_gets_closer(world, name, generator):
    policy = POLICIES.get(name, POLICIES["twisted"])(world)
    policy.is_calibrated = name == "resampling"
    energy = world.target
    ratios = (Smc(energy, policy, 4).run(5000, generator).log_z - energy(SPACE).logsumexp(0)).exp()
    assert abs(float(ratios.mean()) - 1) < 4 * float(ratios.std()) / 70 < 0.15
    means = [
        float(
            world.target.features["contains:c"]
            .measure(Smc(energy, policy, k).sample(600, generator)[0])
            .mean()
        )
        for k in (1, 100)
    ]
    exact = float(energy(SPACE).softmax(0) @ world.target.features["contains:c"].measure(SPACE))
    assert abs(means[1] - exact) < 0.06 and (name != "prior" or abs(means[0] - exact) > 0.15)


def test_a_twists_update_never_runs_the_model(world, generator, monkeypatch):
    policy = POLICIES["twisted"](world)
    batch = policy.sample(64, generator)
    monkeypatch.setattr(Causal, "_run", None)
    assert gradient(policy(batch).sum(), policy).norm() > 0
    assert world.prior.log_prob(batch).isfinite().all()


def test_forgotten_traces_are_computed_again(world, generator, monkeypatch):
    policy = POLICIES["twisted"](world)
    expected = policy.log_prob(SPACE)
    monkeypatch.setattr(world.guided.traces, "capacity", 5)
    world.guided.traces._packed.clear()
    assert_close(policy.log_prob(SPACE), expected, atol=1e-5, rtol=0)
    assert len(world.guided.traces._packed) == 5


def test_a_gpu_takes_hundreds_of_sequences_of_a_large_model_at_once():
    import transformers

    shape = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
    config = transformers.LlamaConfig(
        vocab_size=128_256, num_attention_heads=32, num_key_value_heads=8, **shape
    )
    with torch.device("meta"):
        base = Causal(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    assert base.floats_a_cached_token() == 32 * 2 * 8 * 128
    tokens = classes.TokenClasses(torch.arange(128_256) // 100)
    prior = LmPrior(base, tokens, Context.each(Batch.of([[0] * 32])), 16)
    assert 400 < prior.sequences_at_once(GPU_BATCHING) < 600


def test_products_through_onednn_are_the_same(tiny, monkeypatch):
    for name, value in {"HAS_QUICK_MKL": False, "FEWEST_WEIGHTS": 1, "FEWEST_ROWS": 1}.items():
        monkeypatch.setattr(f"gamrl_ray.models.pretrained.onednn.{name}", value)
    prior = stored_lm(LmTask(tiny, LENGTH, require="length"), 64).prior
    assert_close(prior.log_prob(SPACE), log_prior(tiny), atol=1e-4, rtol=0)
