import math

import pytest
import torch

from gamrl_ray.energy.process import MotifProcess
from tests.support.enumeration import BITS, every_sequence, shares, total_variation


@pytest.mark.parametrize(
    ("motif", "length", "share", "entropy"),
    [
        ("10001011111000", 30, 1.0, math.log(1_113_640)),
        ("1011100111001", 30, 1.0, math.log(2_358_864)),
        ("1000101000101", 30, 1.0, math.log(2_334_480)),
        ("10001011111000", 30, 0.9, 14.935251),
        ("1011100111001", 30, 0.9, 15.610626),
        ("0111010000011101", 100, 1.0, 62.665669),
    ],
)
def test_entropy_has_its_reference_value(motif, length, share, entropy):
    assert MotifProcess(motif, length, share=share).entropy() == pytest.approx(entropy, abs=1e-6)


@pytest.mark.parametrize("motif", ["1", "111", "0101", "1001", "0010110"])
@pytest.mark.parametrize(("p_zero", "share"), [(0.5, 1.0), (0.6, 1.0), (0.3, 0.9)])
def test_it_agrees_with_enumeration(motif, p_zero, share, generator):
    process, space = MotifProcess(motif, 7, p_zero, share), every_sequence(2, 7, 7)
    texts = BITS.decode(space)
    flips = torch.tensor([p_zero ** x.count("0") * (1 - p_zero) ** x.count("1") for x in texts])
    found = torch.tensor([motif in text for text in texts])
    expected = torch.where(found, share / flips[found].sum(), (1 - share) / flips[~found].sum())
    expected = (expected * flips).double()

    assert torch.allclose(process.log_prob(space).exp(), expected, atol=1e-6)
    assert process.entropy() == pytest.approx(float(torch.special.entr(expected).sum()), abs=1e-5)
    assert process.log_prob(space).max() <= process.log_prob_bound() + 1e-9
    assert total_variation(shares(process.sample(100_000, generator), space), expected) < 0.02


def test_other_lengths_are_impossible():
    assert MotifProcess("1", 3).log_prob(BITS.encode(["11", "1111", ""])).isinf().all()


def test_the_path_runs_from_plain_flips_to_the_truth():
    process, space = MotifProcess("1011", 7, 0.6), every_sequence(2, 7, 7)
    assert float(process.softened(space, 0).exp().sum()) == pytest.approx(1)
    assert torch.allclose(process.softened(space, 50).softmax(0), process.log_prob(space).exp())
