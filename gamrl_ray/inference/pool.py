"""Weighted samples of p = P/Z, and what importance sampling estimates from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from gamrl_ray.checkpoints import add_tensors, tensors_in
from gamrl_ray.models.model import Model
from gamrl_ray.models.sampler import Sampler, sample_scored
from gamrl_ray.sequences.batch import KEPT_TOKENS, Batch, Context
from gamrl_ray.storage import Bundle

LogEnergy = Callable[[Batch], Tensor]


def effective_size(log_weights: Tensor) -> float:
    """(Σw)² / Σw², and 0 where nothing has weight."""
    log_size = 2 * log_weights.logsumexp(0) - (2 * log_weights).logsumexp(0)
    return float(log_size.exp().nan_to_num())


@dataclass(frozen=True, eq=False)
class Pool:
    """What is kept of `draws` samples from a proposal q, with log P and log q in float64."""

    batch: Batch
    log_energy: Tensor
    log_proposal: Tensor
    draws: int

    @classmethod
    def draw(
        cls, energy: LogEnergy, proposal: Sampler, n: int, generator: torch.Generator
    ) -> "Pool":
        batch, log_proposal = sample_scored(proposal, n, generator)
        if hasattr(energy, "knowing"):
            return cls(batch, energy.knowing(batch, proposal, log_proposal), log_proposal, n)
        return cls(batch, energy(batch).double(), log_proposal, n)

    @classmethod
    def draw_each(
        cls,
        energy: LogEnergy,
        model: Model,
        contexts: Sequence[Context],
        n: int,
        generator: torch.Generator,
    ) -> list["Pool"]:
        """`n` for the one input of each context. Drawing them together is several times quicker."""
        inputs = Batch.concat([each.inputs for each in contexts])
        joined = Context.of(inputs, [each.prompt(0) for each in contexts])
        batch, log_proposal = model.sample_given(
            joined[joined.index.repeat_interleave(n)], generator
        )
        columns = (x.split(n) for x in (batch.packed, energy(batch).double(), log_proposal))
        return [
            cls(Batch(tokens, context[context.index.new_zeros(n)]).trimmed(), log_energy, own, n)
            for context, tokens, log_energy, own in zip(contexts, *columns, strict=True)
        ]

    @classmethod
    def concat(cls, pools: Sequence["Pool"]) -> "Pool":
        return cls(
            Batch.concat([pool.batch for pool in pools]),
            torch.cat([pool.log_energy for pool in pools]),
            torch.cat([pool.log_proposal for pool in pools]),
            sum(pool.draws for pool in pools),
        )

    def store(self, bundle: Bundle, name: str) -> None:
        bundle.info[name] = {"draws": self.draws}
        tensors = self.batch.tensors() | {
            "log_energy": self.log_energy,
            "log_proposal": self.log_proposal,
        }
        add_tensors(bundle, name, tensors)

    @classmethod
    def restore(cls, bundle: Bundle, name: str, device: torch.device) -> "Pool":
        tensors = tensors_in(bundle, name, device)
        batch, draws = Batch.from_tensors(tensors), bundle.info[name]["draws"]
        return cls(batch, tensors["log_energy"], tensors["log_proposal"], draws)

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, rows: Tensor) -> "Pool":
        return Pool(self.batch[rows], self.log_energy[rows], self.log_proposal[rows], self.draws)

    @cached_property
    def log_weights(self) -> Tensor:
        return self.log_energy - self.log_proposal

    @cached_property
    def weights(self) -> Tensor:
        """Normalised to sum to 1."""
        return self.log_weights.softmax(0)

    @cached_property
    def _log_sums(self) -> list[float]:
        """Of the weights and of their squares, read together so that a GPU is waited for once."""
        return torch.stack([self.log_weights, 2 * self.log_weights]).logsumexp(1).tolist()

    @property
    def ess(self) -> float:
        total, squares = self._log_sums
        return math.exp(2 * total - squares) if math.isfinite(total) else 0.0

    def ess_knowing(self, log_z: float) -> float:
        """The ESS, or 0 if the samples miss most of a mass that is known from elsewhere.

        Until the first rare, heavy sample comes up, the others can have a perfect ESS.
        """
        return self.ess if self.log_z > log_z - math.log(2) else 0.0

    @property
    def log_z(self) -> float:
        return self._log_sums[0] - math.log(self.draws)

    @property
    def log_z_error(self) -> float:
        """The standard error of `log_z`."""
        return math.sqrt(max(1 / self.ess - 1 / self.draws, 0))

    def expect(self, values: Tensor) -> Tensor:
        """E_p over the first axis. A sample without weight adds 0, whatever its value."""
        has_weight = (self.weights > 0).view(-1, *[1] * (values.dim() - 1))
        return self.weights @ values.double().where(has_weight, 0.0)

    def kl(self, log_probs: Tensor) -> float:
        """KL(p‖π) in nats a sequence, from log π of each sample."""
        return float(self.expect(self.log_energy - self.log_z - log_probs))

    def kl_error(self, log_probs: Tensor) -> float:
        """The standard error of `kl`, where these samples also give π a mass of exactly 1."""
        log_ratio = (self.log_energy - self.log_z - log_probs).nan_to_num(0, 0, 0)
        under_policy = (log_probs - self.log_proposal).softmax(0)
        return float((self.weights * (log_ratio - self.kl(log_probs) - 1) + under_policy).norm())

    def bridged_kl(self, log_probs: Tensor, own: "Pool") -> float:
        """KL(p‖π), also from π's `own` samples, without knowing where these ones came from.

        Half of p and half of π make the proposal. Near p this is far sharper than `kl`, since
        the errors in the masses of p and π cancel.
        """
        log_target = torch.cat([self.log_energy, own.log_energy]) - self.log_z
        log_policy = torch.cat([log_probs, own.log_proposal])
        shares = torch.cat([self.weights, torch.full_like(own.log_energy, 1 / len(own))])
        log_scale = shares.log() - log_target.logaddexp(log_policy)
        target, policy = ((each + log_scale).log_softmax(0) for each in (log_target, log_policy))
        has_mass = target > -math.inf
        return float(target.exp()[has_mass] @ (target - policy)[has_mass])

    def total_variation(self, log_probs: Tensor) -> float:
        """TVD(p, π) as E_p max(0, 1 - π/p), which needs samples only where p has mass."""
        ratio = (log_probs - self.log_energy + self.log_z).exp()
        return float(self.expect((1 - ratio).clamp(min=0)))

    def cross_entropy(self, log_probs: Tensor) -> float:
        """CE(p, π) in nats a token."""
        return -float(self.expect(log_probs) / self.expect(self.batch.lengths + 1))

    def threshold_for(self, size: int) -> float:
        """The log-weight at which `thinned` leaves at most about `size` samples."""
        return float(self.log_weights.logsumexp(0)) - math.log(size)

    def thinned_to(self, size: int, generator: torch.Generator) -> "Pool":
        return self.thinned(self.threshold_for(size), generator)

    def thinned(self, log_threshold: float, generator: torch.Generator) -> "Pool":
        """Keep each sample with probability min(1, w / threshold), and reweight it to match.

        Sums of weighted values stay unbiased, and most samples that hardly count are dropped.
        """
        log_keep = (self.log_weights - log_threshold).clamp(max=0)
        reweighted = replace(self, log_proposal=self.log_proposal + log_keep)
        # Evenly spaced marks, unlike independent draws, leave the total weight all but exact.
        reached = log_keep.exp().cumsum(0)
        offset = torch.rand(1, generator=generator, device=reached.device, dtype=torch.float64)
        marks = torch.cat([offset, offset + reached]).floor()
        return reweighted[(marks.diff() > 0) & (log_keep > -math.inf)]


def accept(log_chance: Tensor, generator: torch.Generator) -> Tensor:
    """An independent draw for each entry."""
    uniform = torch.rand(
        len(log_chance), generator=generator, device=log_chance.device, dtype=torch.float64
    )
    return uniform < log_chance.exp()


def draws_at_once(max_length: int) -> int:
    return min(48_000, KEPT_TOKENS // max_length)


def still_needed(drawn: int, ess: float, target_ess: float, max_draws: int) -> int:
    """How many more draws should reach the target, going by those so far. 0 when done."""
    if ess >= target_ess:
        return 0
    wanted = math.ceil(1.1 * target_ess * max(drawn, 1) / max(ess, 1)) - drawn
    return min(wanted, max_draws - drawn)


def draw_until(
    energy: LogEnergy,
    proposal: Sampler,
    target_ess: float,
    max_draws: int,
    generator: torch.Generator,
    known_log_z: float = -math.inf,
) -> Pool:
    """Draw until the effective sample size reaches the target, or the draws reach their cap."""
    pool = Pool.draw(energy, proposal, min(math.ceil(1.3 * target_ess), max_draws), generator)
    while n := still_needed(pool.draws, pool.ess_knowing(known_log_z), target_ess, max_draws):
        pool = Pool.concat([pool, Pool.draw(energy, proposal, n, generator)])
    return pool


def resample(weights: Tensor, n: int, generator: torch.Generator) -> Tensor:
    """`n` rows in random order, each as near to its expected count as whole numbers allow."""
    device = weights.device
    offset = torch.rand(1, generator=generator, device=device, dtype=torch.float64)
    cumulative = weights.cumsum(0)
    points = (torch.randperm(n, generator=generator, device=device) + 1 - offset) / n
    return torch.searchsorted(cumulative, points * cumulative[-1])
