"""Classes of tokens. A twist scales whole classes, so it needs only the prior's mass on each.

That makes an update exact without the output layer, which is half of a small model's work.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gamrl_ray.models.stepping import categorical

# The likeliest tokens get a class each, and the others share clusters of similar embeddings.
SINGLES, CLUSTERS, CLUSTER_UNITS, CLUSTER_PASSES = 1200, 800, 96, 4


class TokenClasses:
    """Class 0 is the end, and holds every end token."""

    def __init__(self, of_token: Tensor) -> None:
        self.of_token, self._sizes = of_token, torch.bincount(of_token)
        self._members = of_token.argsort(stable=True)
        self._starts = self._sizes.cumsum(0) - self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def __deepcopy__(self, memo: object) -> "TokenClasses":
        return self

    @classmethod
    def keeping_apart(cls, labels: list[Tensor], ends: list[int]) -> "TokenClasses":
        """Tokens share a class if they agree in every one of the labels."""
        keys = torch.zeros_like(labels[0])
        for label in labels:
            keys = (keys * (label.max() + 1) + label).unique(return_inverse=True)[1]
        keys[ends] = -1
        return cls(keys.unique(return_inverse=True)[1])

    @property
    def representatives(self) -> Tensor:
        return self._members[self._starts]

    def means(self, by_token: Tensor) -> Tensor:
        sums = by_token.new_zeros(len(self), by_token.shape[1])
        return sums.index_add_(0, self.of_token, by_token) / self._sizes[:, None]

    def masses(self, probs: Tensor) -> Tensor:
        """From `[..., token]` to `[..., class]`."""
        sums = probs.new_zeros(*probs.shape[:-1], len(self))
        return sums.scatter_add_(-1, self.of_token.expand_as(probs), probs)

    def sample_within(self, probs: Tensor, chosen: Tensor, generator: torch.Generator) -> Tensor:
        """For each row, a token of its chosen class."""
        sizes = self._sizes[chosen, None]
        places = torch.arange(int(sizes.max()), device=probs.device)
        tokens = self._members[self._starts[chosen, None] + places.minimum(sizes - 1)]
        own = probs.gather(1, tokens) * (places < sizes)
        picked = categorical((own / own.sum(1, keepdim=True)).log().T, generator)
        return tokens.gather(1, picked[:, None])[:, 0]


def by_similarity(embeddings: Tensor, frequencies: Tensor, generator: torch.Generator) -> Tensor:
    """A label for each token, by k-means on the embeddings' main directions."""
    tokens, order = len(embeddings), frequencies.argsort(descending=True, stable=True)
    if tokens <= SINGLES + CLUSTERS:
        return torch.arange(tokens, device=embeddings.device)
    common = embeddings[order[: 5 * SINGLES]]
    directions = torch.linalg.eigh(common.T.cov())[1][:, -CLUSTER_UNITS:]
    points = normalize(embeddings @ directions - common.mean(0) @ directions)
    weights = frequencies.sqrt().index_fill(0, order[:SINGLES], 0.0)
    centres = points[torch.multinomial(weights, CLUSTERS, generator=generator)]
    for _ in range(CLUSTER_PASSES):
        labels = torch.cat([(part @ centres.T).argmax(1) for part in points.split(8000)])
        sums = torch.zeros_like(centres).index_add_(0, labels, points * weights[:, None])
        centres = normalize(sums)
    labels[order[:SINGLES]] = CLUSTERS + torch.arange(SINGLES, device=labels.device)
    return labels
