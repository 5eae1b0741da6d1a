"""A language model's GAM and policies, from a bundle that holds none of the model's weights."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor
from typing_extensions import TypedDict

from gamrl_ray.checkpoints import tensors_in
from gamrl_ray.energy.target import Target
from gamrl_ray.errors import require
from gamrl_ray.evaluation.description import GamDescription
from gamrl_ray.evaluation.stored import restore_terms
from gamrl_ray.features.feature import Feature
from gamrl_ray.features.specs import parse_feature
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.classes import TokenClasses
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.snapshots import Snapshot
from gamrl_ray.models.pretrained.tokenizer import tokenizer_of
from gamrl_ray.models.pretrained.tuned import LmTuned
from gamrl_ray.models.twists.heads import EmbeddingHead, HeadScales
from gamrl_ray.models.twists.stored import restore_twisted
from gamrl_ray.models.twists.table import TwistTable
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch, Context
from gamrl_ray.storage import Bundle, validated
from gamrl_ray.training.problem import Problem

Precision = Literal["auto", "float32", "bfloat16"]


class SnapshotDescription(TypedDict):
    name: str
    revision: str


class LmDescription(TypedDict):
    kind: Literal["lm"]
    model: str
    # The model and the classifiers, by the names that the user gave.
    snapshots: dict[str, SnapshotDescription]
    # Whether training was allowed these.
    remote_code: bool
    pickles: bool
    length: int
    precision: Precision
    chat: bool
    drops_first_space: bool
    # Those that training uses. A file's are in the private part of a run.
    prompts: list[str]
    energy: GamDescription
    # An estimate of each prompt's log Z.
    log_z: list[float]
    metrics: Point
    warnings: list[str]


def description_of(bundle: Bundle) -> LmDescription:
    return validated(LmDescription, {"prompts": []} | bundle.info, "the run's model")


def store_pool(bundle: Bundle, name: str, pool: Pool, prior: LmPrior) -> None:
    """Relative to r, whose last digits depend on the device."""
    _shifted(pool, -prior.log_prob(pool.batch)).store(bundle, name)


def _shifted(pool: Pool, by: Tensor) -> Pool:
    return replace(pool, log_energy=pool.log_energy + by, log_proposal=pool.log_proposal + by)


class StoredLm:
    """A bundle's contents, on the frozen model that it names."""

    def __init__(self, bundle: Bundle, snapshots: dict[str, Snapshot], base: Causal) -> None:
        self.bundle, self.device, self._snapshots = bundle, base.embeddings.device, snapshots
        self.info = info = description_of(bundle)
        self.tokenizer = tokenizer_of(snapshots[info["model"]], info["drops_first_space"])
        own = self._tensors("prior")
        classes = TokenClasses(own["classes"].long())
        self.prior = LmPrior(base, classes, self.contexts(info["prompts"] or [""]), info["length"])
        self._scales = HeadScales.of(self.prior, own["mean"], own["deviation"])

    def _tensors(self, group: str) -> dict[str, Tensor]:
        return tensors_in(self.bundle, group, self.device)

    def contexts(self, prompts: list[str]) -> Context:
        """Those that training had keep the tokens that the validation sample holds for them."""
        info, stored = self.info, self._tensors("validation").get("inputs")
        rows = (
            {} if stored is None else dict(zip(info["prompts"], Batch(stored).rows(), strict=True))
        )
        new = [text for text in prompts if text not in rows]
        tokens = self.tokenizer.prompts(new, info["chat"], info["length"])
        rows |= zip(new, tokens.rows(), strict=True)
        return Context.each(Batch.of([rows[text] for text in prompts]).to(self.device), 1, prompts)

    def parse(self, spec: str) -> Feature:
        return parse_feature(spec, self.tokenizer, self._snapshots)

    @cached_property
    def target(self) -> Target:
        return Target(self.prior, restore_terms(self.bundle, self.parse))

    def relative_pool(self, name: str, prompts: list[str]) -> Pool:
        """A stored sample that followed these prompts, with its log P and log q less log r."""
        pool = Pool.restore(self.bundle, name, self.device)
        assert pool.batch.context is not None
        context = replace(pool.batch.context, texts=prompts)
        return replace(pool, batch=Batch(pool.batch.packed, context))

    def pool(self, name: str, prompts: list[str]) -> Pool:
        relative = self.relative_pool(name, prompts)
        return _shifted(relative, self.prior.log_prob(relative.batch))

    def reference(self, name: str, prompt: str) -> Reference:
        pool = self.pool(name, [prompt])
        proposal = self.twist(0).given(pool.batch.context and pool.batch.context.first(1))
        return Reference(pool, proposal, self.bundle.info[name]["threshold"])

    def problem(self, start: Model) -> Problem:
        """Each prompt has about the same mass in it."""
        sample = self.pool("validation", self.info["prompts"])
        assert sample.batch.context is not None
        log_z = torch.tensor(self.info["log_z"], dtype=torch.float64, device=self.device)
        sample = replace(sample, log_energy=sample.log_energy - log_z[sample.batch.context.index])
        return Problem(replace(self.target, log_z_by_context=log_z), start, sample)

    def twist(self, seed: int, automata: bool = True) -> Twisted:
        """Before any training."""
        table = TwistTable.blank(len(self.prior.classes), self.prior.max_length)
        if automata and (stored := self._tensors("table")):
            table = TwistTable(**stored)
        return Twisted(self.prior, table, EmbeddingHead(self._scales, table, seed))

    def trained(self) -> Model:
        stored = self.bundle.info["policy"]
        if stored["kind"] == Twisted.kind:
            return restore_twisted(
                self.bundle, self.prior, partial(EmbeddingHead, self._scales, seed=0)
            )
        policy = LmTuned(self.prior, stored["lora_rank"], 0)
        require(policy.names == stored["names"], "transformers now names the weights differently")
        policy.load_state_dict(self._tensors("policy"))
        return policy
