"""Strings a second, on one core and on a GPU if there is one."""

import subprocess
import sys

import torch

from benchmarks import plain
from benchmarks.measuring import seconds, show
from gamrl_ray.features.feature import measure_all
from gamrl_ray.features.specs import parse_feature
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.seeding import stream
from gamrl_ray.tasks.motif.presets import PRESETS, PUBLISHED_FEATURES, PresetName, feature_specs
from gamrl_ray.tasks.motif.task import BITS

LENGTH, CAP, MOTIF = 30, 40, "10001011111000"


def white_noise(preset: PresetName, length: int = LENGTH, cap: int = CAP) -> Lstm:
    """Its strings share as few prefixes as any can, which makes it the slowest to sample."""
    network = Lstm(len(BITS), cap, PRESETS[preset].architecture, seed=0)
    return network.make_white_noise(length, length)


def operations_a_string(network: Lstm) -> float:
    """Of the matrix products of a standard LSTM."""
    matrices = [x for x in (*network.lstm.parameters(), network.output.weight) if x.dim() == 2]
    return 2.0 * (LENGTH + 1) * sum(matrix.numel() for matrix in matrices)


def compare(preset: PresetName, n: int, peak: float, device: torch.device) -> None:
    network, generator = white_noise(preset).to(device), stream(0, "benchmark", device)
    ours = n / seconds(lambda: network.sample(n, generator))
    baseline = plain.BATCH / seconds(lambda: plain.sample(network), repeats=15)
    show(f"{preset} network: ours", f"{ours:,.0f} strings/s")
    show("  the plain way", f"{baseline:,.0f} strings/s, so ours is {ours / baseline:.1f}×")
    share = ours * operations_a_string(network) / peak
    show("  a standard LSTM's products at our rate", f"{share:.0%} of the machine's rate")
    if preset == "compact":
        specs, batch = feature_specs(MOTIF), network.sample(n, generator)
        features = [parse_feature(specs[name], BITS) for name in PUBLISHED_FEATURES]
        share = seconds(lambda: measure_all(features, batch)) * ours / n
        show("  the five features", f"{share:.1%} of the sampling time")


def main() -> None:
    for name, scale in {"cpu": 1, "cuda": 20}.items():
        if name == "cpu" or torch.cuda.is_available():
            device, side = torch.device(name), 1000 if name == "cpu" else 8000
            matrix = torch.randn(side, side, device=device)
            peak = 2 * side**3 / seconds(lambda matrix=matrix: matrix @ matrix)
            show(f"{name}: a large matrix product", f"{peak / 1e9:.0f} GFLOP/s")
            compare("compact", 48_000 * scale, peak, device)
            compare("paper", 2000 * scale, peak, device)
    command = [sys.executable, "-m", "gamrl_ray", "--help"]
    taken = seconds(lambda: subprocess.run(command, capture_output=True, check=True))
    show("gamrl --help", f"{taken:.2f} s")
