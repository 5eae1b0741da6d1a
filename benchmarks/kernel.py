"""An update's scores and gradient: the kernel, torch.nn.LSTM, and torch.compile of a plain loop."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.measuring import seconds, show
from benchmarks.sampling import LENGTH, white_noise
from gamrl_ray.models import devices
from gamrl_ray.models.kernel.recurrence import run_layer
from gamrl_ray.seeding import stream

BATCH, REPEATS = 64, 101


def cell(inputs: Tensor, hidden: Tensor, memory: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    admit, keep, candidate, emit = (inputs + hidden @ weights.T).chunk(4, 1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def main() -> None:
    network = white_noise("compact").make_trainable()
    batch, units = network.sample(BATCH, stream(0, "benchmark")), network.architecture.hidden
    compiled, (inputs, targets, _) = torch.compile(cell), batch.teacher_forcing()

    def by_compiled_cells() -> Tensor:
        incoming, recurrent, *biases = network.lstm.all_weights[0]
        embedded = network.token_embedding[inputs] + network.position_embedding[: len(inputs), None]
        state, outputs = (torch.zeros(BATCH, units),) * 2, []
        for step in embedded @ incoming.T + sum(biases):
            state = compiled(step, *state, recurrent)
            outputs.append(state[0])
        return network.log_probs_from(torch.stack(outputs)).gather(1, targets[:, None])

    def timed(label: str, scores: partial[Tensor]) -> None:
        both = seconds(lambda: scores().sum().backward(), REPEATS)
        show(
            label,
            f"{1e3 * seconds(scores, REPEATS):.2f} ms, and {1e3 * both:.2f} with the gradient",
        )

    timed("the kernel", partial(network, batch))
    with patch.object(devices, "CPU_BATCHING", replace(devices.CPU_BATCHING, uses_kernel=False)):
        timed("torch.nn.LSTM", partial(network, batch))
    timed("torch.compile", partial(by_compiled_cells))
    matrix, steps = torch.randn(1000, 1000), LENGTH + 1
    shapes = (4 * units, units + 3), (steps, 4 * units), (3, steps, BATCH)
    layer = seconds(partial(run_layer, *(torch.randn(x).numpy() for x in shapes)), REPEATS)
    ours, peak = (
        2 * 4 * units * (units + 3) * steps * BATCH / layer,
        2e9 / seconds(lambda: matrix @ matrix),
    )
    show(
        "the forward layer's products",
        f"{ours / 1e9:.0f} GFLOP/s, of a large product's {peak / 1e9:.0f}",
    )
