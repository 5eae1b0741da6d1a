"""Against enumeration, on a translator with two symbols and outputs of at most three."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from gamrl_ray.algorithms.conditional import ALGORITHMS
from gamrl_ray.features.feature import measure_all
from gamrl_ray.models.translator import Translator
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.tasks.bleu.conditional_gam import conditional_terms, fit_weights
from gamrl_ray.tasks.bleu.fine_tuning import SAMPLES, SOURCES, Curves
from gamrl_ray.tasks.bleu.numbers import english, french
from gamrl_ray.tasks.bleu.scores import Bleu
from gamrl_ray.tasks.bleu.subwords import Subwords
from gamrl_ray.tasks.bleu.translation import TextModel
from gamrl_ray.training.loss import Minibatch
from gamrl_ray.training.problem import Problem, Rewards
from tests.support.enumeration import (
    assert_same_gradient,
    every_sequence,
    gradient,
    shares,
    total_variation,
)

SPACE = every_sequence(2, 3)
REWARD = torch.linspace(0, 1, len(SPACE))


def translator():
    return Translator(2, 8, seed=0, slack=1)


def given(source, times):
    return Context.each(Batch.of([[source]]), times)


def log_probs(network, source=0):
    return network(Batch(SPACE.tokens, given(source, len(SPACE))))


def weights_of(name, reward, log_energy=None, log_policy=0.0):
    """From `[context, sample]`, with a value function of 0.7."""
    contexts, samples = reward.shape
    batch = Batch(
        torch.zeros(reward.numel(), 0), Context.each(Batch(torch.zeros(contexts, 0)), samples)
    )
    log_energy = (reward if log_energy is None else log_energy).flatten()
    scores = SimpleNamespace(sequences=log_policy, summaries=torch.zeros(contexts, 1))
    state = SimpleNamespace(value=lambda summaries: summaries + 0.7)
    minibatch = Minibatch(batch, reward=reward.flatten(), log_energy=log_energy)
    return ALGORITHMS[name].weights(minibatch, scores, state).view(reward.shape)


@torch.no_grad()
def test_stepping_agrees_with_scoring():
    network, context = translator(), Context.each(Batch.of([[0], [1, 1]]))
    state = network.select(network.start(2, context), torch.tensor([1, 0]))
    steps = [network.step(state, torch.tensor(ids))[0] for ids in ([0, 0], [2, 2])]
    expected = network(Batch(torch.ones(2, 1).long(), context)).flip(0)
    assert torch.allclose(steps[0][2] + steps[1][0], expected, atol=1e-5)


@pytest.mark.parametrize("source", [0, 1])
def test_samples_follow_probabilities_that_sum_to_one(source, generator):
    network = translator()
    expected = log_probs(network, source).detach().exp()
    samples = network.generate(given(source, 40_000), generator)[0]
    assert float(expected.sum()) == pytest.approx(1, abs=1e-5)
    assert total_variation(shares(samples, SPACE), expected) < 0.015


def test_padding_changes_nothing():
    network, outputs = translator(), Batch.of([[1], [0, 1, 1, 0]])
    together = network(Batch(outputs.tokens, Context.each(Batch.of([[0], [1, 1, 0]]))))
    assert together[0].item() == pytest.approx(log_probs(network)[2].item(), abs=1e-5)


@pytest.mark.parametrize("name", ["reinforce", "reinforce_value", "reinforce_loo"])
def test_no_baseline_changes_the_expected_gradient(name):
    network = translator()
    log_policy = log_probs(network)
    draws = torch.tensor(list(product(range(len(SPACE)), repeat=3)))
    weights = weights_of(name, REWARD[draws])
    expected = log_policy.detach()[draws].sum(1).exp() @ (weights * log_policy[draws]).mean(1)
    assert_same_gradient(gradient(expected, network), gradient(log_policy.exp() @ REWARD, network))


def test_each_baseline_has_its_value():
    reward = torch.tensor([[0.0, 0.3, 0.9]])
    assert weights_of("reinforce_loo", reward)[0].tolist() == pytest.approx([-0.6, -0.15, 0.75])
    assert weights_of("reinforce_value", reward)[0].tolist() == pytest.approx([-0.7, -0.4, 0.2])


def test_the_entropy_bonus_has_the_entropys_gradient():
    network = translator()
    algorithm, log_policy = replace(ALGORITHMS["reinforce"], entropy_bonus=1.0), log_probs(network)
    outputs = (Batch(row[None], given(0, 1)) for row in SPACE.tokens)
    losses = [
        algorithm.loss(Minibatch(x, reward=torch.zeros(1)), network.score(x), None) for x in outputs
    ]
    assert_same_gradient(
        gradient(log_policy.detach().exp() @ torch.stack(losses), network),
        gradient(log_policy.exp() @ log_policy, network),
    )


@pytest.mark.parametrize(("bias", "is_stuck"), [(30.0, True), (0.0, False)])
def test_plain_reinforce_stays_on_a_poor_deterministic_output(bias, is_stuck, generator):
    network = translator()
    network.output_bias.data[0] = bias
    optimiser = torch.optim.SGD(network.parameters(), 0.2)
    for _ in range(150):
        log_policy = log_probs(network)
        drawn = torch.multinomial(log_policy.detach().exp(), 16, True, generator=generator)[None]
        weights = weights_of("reinforce", 0.1 + REWARD[drawn])
        optimiser.zero_grad()
        (-weights * log_policy[drawn]).mean().backward()
        optimiser.step()
    reward = (log_probs(network).exp() @ REWARD).item()
    assert reward < 1e-6 if is_stuck else reward > 0.45


def conditional_dpg_gain(log_policy, log_energy, contexts, generator):
    """With as many samples a context as training has."""
    chances = log_policy.detach().exp()
    drawn = torch.multinomial(chances, contexts * SAMPLES, True, generator=generator)
    drawn = drawn.view(contexts, SAMPLES)
    weights = weights_of(
        "dpg_conditional", REWARD[drawn], log_energy[drawn], log_policy.detach()[drawn].flatten()
    )
    return (weights * log_policy[drawn]).mean()


@pytest.mark.parametrize("source", [0, 1])
def test_near_p_conditional_dpg_has_the_gradient_less_one_samples_share(source, generator):
    """A sample's own weight is in Ẑ, which to first order shrinks the gradient by 1 / samples."""
    network = translator()
    log_policy = log_probs(network, source)
    log_energy = 500 * source + log_policy.detach().double() + (0.2 - 0.3 * source) * REWARD
    estimate = conditional_dpg_gain(log_policy, log_energy, 50_000, generator)
    exact = (1 - 1 / SAMPLES) * log_energy.softmax(0).float() @ log_policy
    assert_same_gradient(gradient(estimate, network), gradient(exact, network), 0.02)


def test_from_afar_conditional_dpg_still_ends_at_p(generator):
    logits, log_energy = torch.zeros(len(SPACE), requires_grad=True), 4 * REWARD
    optimiser = torch.optim.SGD([logits], 3.0, maximize=True)
    for _ in range(600):
        optimiser.zero_grad()
        conditional_dpg_gain(logits.log_softmax(0), log_energy, SOURCES, generator).backward()
        optimiser.step()
    assert total_variation(logits.detach().softmax(0), log_energy.softmax(0)) < 0.002


def test_the_reported_entropy_and_cross_entropy_agree_with_enumeration(generator):
    network = translator()
    subwords = SimpleNamespace(encode=lambda texts: Batch.of([[*map(int, x)] for x in texts]))
    model, log_policy = TextModel(network, subwords), log_probs(network).detach()
    entropy = float(-log_policy.exp() @ log_policy)
    assert model.entropy([("0", "")] * 4000, generator) == pytest.approx(entropy, rel=0.03)
    assert model.cross_entropy([("0", "1")]) == pytest.approx(-float(log_policy[2]) / 2, abs=1e-5)


def test_the_reported_gradient_variance_agrees_with_enumeration(generator):
    network, algorithm = translator(), ALGORITHMS["reinforce"]
    log_policy = log_probs(network)
    chances = log_policy.detach().exp().double()
    rewards = SPACE.lengths.float()
    each = torch.stack([gradient(x, network) for x in rewards * log_policy])
    variance = float(chances @ (each - chances @ each).square().sum(1)) / 50
    problem = Problem(
        None, network, None, rewards=Rewards(lambda _: given(0, 50), lambda x: x.lengths)
    )
    state = SimpleNamespace(policy=network, loss=None)
    found = Curves(problem, print, algorithm, print).gradient_variance(state, 300, generator)
    assert found["gradient_variance"] == pytest.approx(variance, rel=0.15)


def test_conditional_dpg_skips_a_context_without_mass():
    log_weights = torch.tensor([[0.0, 0.0], [1.0, 3.0]]).log()
    weights = weights_of("dpg_conditional", log_weights, log_weights)
    assert weights.flatten().tolist() == pytest.approx([0, 0, -0.5, 0.5])


def test_the_fit_recovers_the_weights_of_an_enumerable_conditional_gam():
    coins, weights = np.random.default_rng(0), np.array([1.0, -0.5])
    design, priors = coins.normal(size=(5, 12, 2)), coins.dirichlet(np.ones(12), 5)
    targets = softmax(np.log(priors) + design @ weights, 1)
    references = np.concatenate([design[x, coins.choice(12, 3000, p=targets[x])] for x in range(5)])
    samples = np.concatenate(
        [design[x, coins.choice(12, (3000, 4), p=priors[x])] for x in range(5)]
    )
    assert fit_weights(references, samples) == pytest.approx(weights, abs=0.04)


def test_features_and_weights_by_length():
    subwords = Subwords.learn(["7 ab", "8"], 20)
    features = [
        x.feature for x in conditional_terms(["length_ratio", "numbers_copied"], True, subwords)
    ]
    batch = Batch(subwords.encode(["7 ab", "8"]).tokens, Context.each(SPACE[:1], 2, ["x 7"]))
    tilt = measure_all(features, batch) @ torch.tensor([1, 10, 0, 100]).double()
    assert tilt.tolist() == pytest.approx([34 / 3 + 100 * np.log(0.2), 1 / 3])


def test_bleu_has_its_textbook_value():
    by_hand = (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25
    assert Bleu().sentence("a b c d e x", "a b c d e f") == pytest.approx(by_hand)
    assert Bleu().corpus(["a b c d e x"], ["a b c d e f"]) == pytest.approx(100 * by_hand)


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [("我今天想去公园散步。", "zh"), ("きょうは公園に行きたいです。", "char")],
)
def test_text_without_spaces_needs_and_gets_another_tokenizer(text, tokenizer):
    assert "--bleu-tokenizer" in Bleu().doubts([text])[0]
    suitable = Bleu(tokenizer)
    assert not suitable.doubts([text]) and f"tok:{tokenizer}" in suitable.signature
    assert (suitable.sentence(text, text), suitable.corpus([text], [text])) == pytest.approx(
        (1, 100)
    )


def test_only_text_that_bleu_cannot_score_is_doubted():
    assert not Bleu().doubts(["the sign says 出口 over the door", "나는 오늘 공원에 가고 싶다"])
    assert not Bleu().doubts(["我 今天 想 去 公园 散步 。"])
    assert "four tokens" in Bleu().doubts(["red hat", "pen"])[0]


def test_the_generated_corpus_is_correct():
    assert english(1271) == "one thousand two hundred seventy-one"
    assert french(1271) == "mille deux cent soixante et onze"
    assert [french(n) for n in (80, 91, 300)] == [
        "quatre-vingts",
        "quatre-vingt-onze",
        "trois cents",
    ]
