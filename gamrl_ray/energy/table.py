"""An energy that is a table of rewards, and the even choice among its sequences."""

import math

import numpy as np
import torch
from torch import Tensor

from gamrl_ray.sequences.batch import Batch


class RewardTable:
    """log P(x) is x's log-reward, and -inf if it is not listed."""

    def __init__(self, sequences: Batch, log_rewards: Tensor) -> None:
        self.sequences, self.log_rewards = sequences, log_rewards
        self._keys, rows = np.unique(self._as_keys(sequences), return_index=True)
        self._values = log_rewards.cpu().numpy()[rows]

    def _as_keys(self, batch: Batch) -> np.ndarray:
        """Each sequence's bytes. The place past the longest tells a longer one from its prefix."""
        padded = batch.padded_to(self.sequences.width + 1).packed.to(self.sequences.packed.dtype)
        rows = np.ascontiguousarray(padded.cpu().numpy())
        return rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()

    def __call__(self, batch: Batch) -> Tensor:
        keys = self._as_keys(batch)
        places = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        values = np.where(self._keys[places] == keys, self._values[places], -math.inf)
        return torch.tensor(values, device=batch.device)


class Listed:
    """Each of a table's sequences is as likely as any other. It knows no reward."""

    def __init__(self, sequences: Batch) -> None:
        even = torch.full((len(sequences),), -math.log(len(sequences)), dtype=torch.float64)
        self.sequences, self._table = sequences, RewardTable(sequences, even)

    def sample(self, n: int, generator: torch.Generator) -> Batch:
        rows = torch.randint(
            len(self.sequences), (n,), generator=generator, device=generator.device
        )
        return self.sequences[rows]

    def log_prob(self, batch: Batch) -> Tensor:
        return self._table(batch)
