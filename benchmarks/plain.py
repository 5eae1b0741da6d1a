"""The baseline: off-policy DPG, written the plain way."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Categorical

from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.sequences.batch import END, Batch
from gamrl_ray.tasks.motif.task import BITS

BATCH, BATCHES_BETWEEN_SWAPS = 128, 40


@torch.no_grad()
def sample(network: Lstm, n: int = BATCH) -> tuple[list[str], Tensor]:
    """Strings and their log-probabilities, from nn.LSTM stepped with Categorical."""
    ids = torch.full((n,), END, device=network.device)
    running, state, steps = torch.ones_like(ids, dtype=torch.bool), None, []
    total = torch.zeros(n, device=network.device)
    for position in range(network.max_length):
        embedded = network.token_embedding[ids] + network.position_embedding[position]
        hidden, state = network.lstm(embedded[None], state)
        choice = Categorical(logits=network.output(hidden[0]) + network.position_bias[position])
        ids = choice.sample() * running
        total += choice.log_prob(ids) * running
        steps.append(ids)
        running = ids != END
        if not running.any():
            break
    return BITS.decode(Batch.from_ids(torch.stack(steps))), total


def train(start: Lstm, motif: str, validation: Batch, lr: float) -> Iterator[Lstm]:
    """Off-policy DPG on the exact energy. Gives the policy after each swap check, for ever."""
    policy, proposal, length = start.copy().make_trainable(), start, validation.width
    adam, best = torch.optim.Adam(policy.parameters(), lr), -math.inf
    while True:
        for _ in range(BATCHES_BETWEEN_SWAPS):
            strings, log_proposal = sample(proposal)
            energy = torch.tensor([len(x) == length and motif in x for x in strings])
            if energy.any():
                # Normalised, or Adam's step would shrink as q concentrates and P/q falls.
                weights = (energy.log() - log_proposal).softmax(0)
                adam.zero_grad()
                (-weights @ policy(BITS.encode(strings))).backward()
                adam.step()
        with torch.no_grad():
            score = float(policy(validation).mean())
        if score > best:
            proposal, best = policy.copy(), score
        yield policy
