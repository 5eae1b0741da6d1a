"""A twist of a pretrained model: π(a|s) ∝ r(a|s) · ψ(s, the class of a).

Its scores come from the prior's traces, so an update runs neither the blocks nor the output layer.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize

from gamrl_ray.errors import UserError
from gamrl_ray.models.policy import Scores
from gamrl_ray.models.pretrained.policy import LmPolicy, entries
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.twisted import Twist, TwistTable
from gamrl_ray.seeding import global_stream
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Json

HEAD_UNITS = 64
# Tokenizers differ in how they decode broken characters, so nothing is quite ruled out.
RULED_OUT = -60.0


@dataclass(frozen=True, eq=False)
class HeadInputs:
    """Fixed scalings for the head. A few of a model's units are far larger than the rest."""

    mean: Tensor
    deviation: Tensor
    # `[class, unit]`
    embeddings: Tensor

    def __deepcopy__(self, memo: object) -> "HeadInputs":
        return self

    @classmethod
    def of(cls, prior: LmPrior, mean: Tensor, deviation: Tensor) -> "HeadInputs":
        means = prior.classes.means(prior.base.embeddings)
        return cls(mean, deviation, normalize((means - means.mean(0)) / (means.std(0) + 1e-6)))


class LmTwistScores(Scores):
    policy: "LmTwisted"

    def __init__(self, policy: "LmTwisted", batch: Batch) -> None:
        super().__init__(policy, batch)
        before, self._chosen, self.counted = policy.class_ids(batch)
        self.inputs, self.targets = self.inputs[: len(before)], self.targets[: len(before)]
        self._states = policy.table.states(before)

    @cached_property
    def _parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of each token: log r, the table's rise, the head's log ψ, and the log-normaliser."""
        trace = self.policy.prior.trace(self.batch)
        positions = torch.arange(len(self._states), device=self.policy.device)[:, None]
        rises, learned = self.policy.twists(positions, self._states, trace.features)
        log_prior = entries(trace.log_masses, self._chosen) + trace.within
        # A trace that was made again rounds otherwise. Its first step makes up the difference.
        rounding = self.policy.prior.first_log_prob(self.batch) - (log_prior * self.counted).sum(0)
        log_prior[0] += rounding.float()
        log_total = (trace.log_masses + rises + learned).logsumexp(2)
        return log_prior, entries(rises, self._chosen), entries(learned, self._chosen), log_total

    @cached_property
    def next_tokens(self) -> Tensor:
        raise UserError("a language model's twist has no `next_tokens`: use --policy lora")

    @cached_property
    def tokens(self) -> Tensor:
        log_prior, rises, learned, log_total = self._parts
        return (log_prior + rises + learned - log_total) * self.counted

    @cached_property
    def prior_prefixes(self) -> Tensor:
        return (self._parts[0] * self.counted).cumsum(0)

    @cached_property
    def twists(self) -> Tensor:
        _, rises, learned, _ = self._parts
        return (rises * self.counted).cumsum(0) + learned.gather(0, self.counted.cumsum(0) - 1)


class LmTwisted(LmPolicy, Twist):
    kind = "pretrained_twisted"

    def __init__(self, prior: LmPrior, table: TwistTable, inputs: HeadInputs, seed: int) -> None:
        """The table's ids are the prior's classes."""
        super().__init__(prior.base, prior.classes, prior.prompts, prior.max_length)
        self.prior, self.table, self.inputs = prior, table, inputs
        units = inputs.embeddings.shape[1]
        self.floats_a_token = units + 6 * len(prior.classes)
        with global_stream(seed, "twist"):
            self.hidden = nn.Parameter(0.3 * torch.randn(units, HEAD_UNITS))
            self.by_state = nn.Parameter(torch.randn(len(table.moves), HEAD_UNITS))
        self.by_position = nn.Parameter(torch.zeros(self.max_length, HEAD_UNITS))
        # A class's output weights follow from its embedding, so that similar tokens learn together.
        self.output = nn.Parameter(torch.zeros(units, HEAD_UNITS))
        self.by_move = nn.Parameter(torch.zeros(table.moves.shape[1], HEAD_UNITS))
        self.to(prior.device)

    def description(self) -> Json:
        return {"table": list(self.table.moves.shape), "is_calibrated": self.is_calibrated}

    def moved(self, states: Tensor, chosen: Tensor) -> Tensor:
        return self.table.after(states, chosen)

    def twists(
        self, positions: Tensor | int, states: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        rises = self.table.rises[positions, states].clamp(min=RULED_OUT)
        features = normalize((features - self.inputs.mean) / self.inputs.deviation, dim=-1)
        hidden = features @ self.hidden + embedding(states, self.by_state)
        hidden = (hidden + self.by_position[positions]).relu() / HEAD_UNITS**0.5
        weights = self.inputs.embeddings @ self.output + embedding(self.table.classes, self.by_move)
        learned = hidden @ weights.T
        return rises.gather(-1, self.table.classes.expand_as(learned)), learned

    def remember(self, batch: Batch, packed: Tensor, log_probs: Tensor) -> Tensor:
        return self.prior.remember(batch, packed, log_probs)

    def score(self, batch: Batch) -> LmTwistScores:
        return LmTwistScores(self, self.in_context(batch))
