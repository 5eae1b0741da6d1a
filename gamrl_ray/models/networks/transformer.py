"""A small causal transformer, which steps with a key-value cache."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from gamrl_ray.models.network import Network
from gamrl_ray.sequences.batch import Context

# One block cannot match a pattern: it takes a second to attend by what came before a token.
FEWEST_BLOCKS, MOST_HEADS = 2, 4


class _Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = math.gcd(width, MOST_HEADS), nn.Dropout(dropout)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, hidden: Tensor, cache: Tensor | None = None) -> Tensor:
        """`[sequence, step, unit]`. With a cache there is one step, which fills its last place."""
        projected = self.project(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = projected
        if cache is not None:
            cache[:, :, :, -1:] = projected[1:]
            key, value = cache
        attended = scaled_dot_product_attention(query, key, value, is_causal=cache is None)
        hidden = hidden + self.dropout(self.merge(attended.transpose(1, 2).flatten(2)))
        return hidden + self.dropout(self.feed_forward(hidden))


@dataclass
class _State:
    # `[block, key or value, sequence, head, position, unit]`
    cache: Tensor
    position: int = 0


class Transformer(Network):
    kind = "transformer"

    def build(self) -> None:
        shape, width = self.architecture, self.architecture.hidden
        depth = max(shape.layers, FEWEST_BLOCKS)
        self.token_embedding = nn.Embedding(self.symbols + 1, width)
        self.position_embedding = nn.Parameter(torch.randn(self.max_length + 1, width))
        self.blocks = nn.ModuleList(_Block(width, shape.dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.floats_a_token += 16 * width * depth
        self.floats_a_state += 2 * width * depth * self.max_length

    def features(self, inputs: Tensor) -> Tensor:
        hidden = self.token_embedding(inputs.T) + self.position_embedding[: len(inputs)]
        for block in self.blocks:
            hidden = block(hidden)
        return self.norm(hidden).transpose(0, 1)

    def stepper(self) -> "Transformer":
        return self

    def start(self, n: int, context: Context | None = None) -> _State:
        width = self.architecture.hidden
        heads = math.gcd(width, MOST_HEADS)
        shape = len(self.blocks), 2, n, heads, self.max_length, width // heads
        return _State(self.position_embedding.new_empty(shape))

    def step(self, state: _State, ids: Tensor) -> tuple[Tensor, Tensor]:
        position, state.position = state.position, state.position + 1
        hidden = self.token_embedding(ids[:, None]) + self.position_embedding[position]
        for block, cache in zip(self.blocks, state.cache, strict=True):
            hidden = block(hidden, cache[:, :, :, : position + 1])
        features = self.norm(hidden[:, 0]).T
        return self.log_probs_at(position, features, self.output.weight), features

    def select(self, state: _State, rows: Tensor) -> _State:
        selected, filled = self.start(len(rows)).cache, slice(state.position)
        selected[..., filled, :] = state.cache[..., filled, :].index_select(2, rows)
        return _State(selected, state.position)
