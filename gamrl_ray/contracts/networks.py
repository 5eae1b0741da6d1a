"""What every network must do."""

import torch

from gamrl_ray.contracts.enumeration import expect, shares
from gamrl_ray.inference.enumeration import every_sequence
from gamrl_ray.models.network import Architecture, Network
from gamrl_ray.seeding import CPU, stream
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle

SMALL = Architecture(hidden=12, embedding=6)
TOLERANCE = 1e-4


def small_network(
    kind: type[Network],
    symbols: int = 2,
    longest: int = 6,
    seed: int = 0,
    architecture: Architecture = SMALL,
) -> Network:
    """Far from uniform, and with most of its mass on long sequences."""
    network = kind(symbols, longest, architecture, seed).scale_output(3.0)
    network.output.bias.data[0] -= 1.5
    return network


def _space(network: Network) -> Batch:
    return every_sequence(network.symbols, network.max_length)


@torch.no_grad()
def scores_a_distribution(network: Network) -> str:
    space = _space(network)
    scores = network(space).double()
    total = float(scores.exp().sum())
    expect(
        abs(total - 1) < TOLERANCE, f"probabilities sum to {total:.6g}: does `features` look ahead?"
    )
    gap = float((network.log_prob(space) - scores).abs().max())
    expect(gap < TOLERANCE, f"scoring by steps is {gap:.3g} off the forward pass")
    return "probabilities sum to 1, and scoring by steps agrees with the forward pass"


@torch.no_grad()
def samples_what_it_scores(network: Network) -> str:
    space, generator, many = _space(network), stream(0, "contract"), 100_000
    for n in (1, 100, 3000):
        batch, scores = network.sample_scored(n, generator)
        gap = float((scores - network(batch)).abs().max())
        expect(len(batch) == n and gap < TOLERANCE, f"samples' own scores are off by {gap:.3g}")
    expected = many * network.log_prob(space).exp()
    errors = many * shares(network.sample(many, generator), space) - expected
    expect(
        (errors.abs() < 5 * expected.sqrt() + 3).all(), "samples do not follow the probabilities"
    )
    return "samples follow the probabilities"


@torch.no_grad()
def steps_and_selects(network: Network) -> str:
    """Each step branches every prefix into all its extensions, in reverse order."""
    stepper, symbols = network.stepper(), torch.arange(network.symbols).flip(0)
    state, ids = stepper.start(1), torch.zeros(1).long()
    prefixes, totals = torch.zeros(1, 0).long(), torch.zeros(1)
    for _ in range(network.max_length):
        log_probs, features = stepper.step(state, ids)
        expect(
            features.shape == (network.architecture.hidden, len(ids)),
            "features are not [unit, sequence]",
        )
        gap = float((totals + log_probs[0] - network(Batch(prefixes))).abs().max())
        expect(gap < TOLERANCE, f"after selecting, steps are {gap:.3g} off the forward pass")
        rows = torch.arange(len(ids)).flip(0).repeat_interleave(len(symbols))
        state, ids = stepper.select(state, rows), symbols.repeat(len(ids)) + 1
        prefixes, totals = (
            torch.cat([prefixes[rows], ids[:, None] - 1], 1),
            totals[rows] + log_probs[ids, rows],
        )
    return "stepping and selecting give every prefix its probability"


def is_stored_and_copied_whole(network: Network) -> str:
    space, bundle, twin = _space(network), Bundle(), network.copy()
    for parameter in twin.trainable_parameters():
        parameter.data.mul_(0.5)
    twin.store(bundle, "policy")
    restored = type(network).restore(bundle, "policy", CPU)
    expect(torch.equal(restored.log_prob(space), twin.log_prob(space)), "storing changes it")
    expect(not torch.equal(network.log_prob(space), twin.log_prob(space)), "a copy shares weights")
    return "it is stored and copied whole"


NETWORK_CHECKS = (
    scores_a_distribution,
    samples_what_it_scores,
    steps_and_selects,
    is_stored_and_copied_whole,
)
