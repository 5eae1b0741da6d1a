"""A language model's GAM and policies, from a bundle that holds none of the model's weights."""

from dataclasses import replace
from functools import cached_property
from typing import Literal, NotRequired

import torch
from torch import Tensor
from typing_extensions import TypedDict

from gamrl_ray.checkpoints import tensors_in
from gamrl_ray.energy.gam import Gam
from gamrl_ray.errors import require
from gamrl_ray.evaluation.description import GamDescription
from gamrl_ray.features.specs import Feature
from gamrl_ray.features.text import TextFeatures
from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.classes import TokenClasses
from gamrl_ray.models.pretrained.policy import LmPolicy
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.snapshots import Snapshot
from gamrl_ray.models.pretrained.tokenizer import tokenizer_of
from gamrl_ray.models.pretrained.tuned import LmTuned
from gamrl_ray.models.pretrained.twisted import HeadInputs, LmTwisted
from gamrl_ray.models.twisted import TwistTable
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle, validated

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
    drops_first_space: NotRequired[bool]
    # Those that training uses. A file's are in the private part of a run.
    prompts: list[str]
    energy: GamDescription
    targets: dict[str, float]
    # An estimate of each prompt's log Z.
    log_z: list[float]
    automaton_states: int
    metrics: Point
    warnings: list[str]


def description_of(bundle: Bundle) -> LmDescription:
    return validated(LmDescription, {"prompts": []} | bundle.info, "the run's model")


def store_pool(bundle: Bundle, name: str, pool: Pool, prior: LmPrior) -> None:
    """Relative to r, whose last digits depend on the device."""
    _shifted(pool, -prior.log_prob(pool.batch)).store(bundle, name)


def _shifted(pool: Pool, by: Tensor) -> Pool:
    return replace(pool, log_energy=pool.log_energy + by, log_proposal=pool.log_proposal + by)


class Steered:
    def __init__(self, bundle: Bundle, snapshots: dict[str, Snapshot], base: Causal) -> None:
        self.bundle, self.device = bundle, base.embeddings.device
        self.info = info = description_of(bundle)
        self.tokenizer = tokenizer_of(
            snapshots[info["model"]], info.get("drops_first_space", False)
        )
        self._parser = TextFeatures(self.tokenizer, snapshots)
        own = self._tensors("prior")
        classes = TokenClasses(own["classes"].long())
        self.prior = LmPrior(base, classes, self.prompts(info["prompts"] or [""]), info["length"])
        self._inputs = HeadInputs.of(self.prior, own["mean"], own["deviation"])

    def _tensors(self, group: str) -> dict[str, Tensor]:
        return tensors_in(self.bundle, group, self.device)

    def prompts(self, texts: list[str]) -> Batch:
        """Those that training had keep the tokens that they had then."""
        info, rows = self.info, dict(self._rendered)
        new = [text for text in texts if text not in rows]
        rows |= zip(
            new, self.tokenizer.prompts(new, info["chat"], info["length"]).rows(), strict=True
        )
        return Batch.of([rows[text] for text in texts]).to(self.device)

    @cached_property
    def _rendered(self) -> dict[str, list[int]]:
        """The validation sample holds them as its contexts."""
        tokens = self._tensors("validation").get("inputs")
        return (
            {}
            if tokens is None
            else dict(zip(self.info["prompts"], Batch(tokens).rows(), strict=True))
        )

    def stored_prompt(self, sample: str) -> Batch:
        """The one that a stored sample followed."""
        return Batch(self._tensors(sample)["inputs"])

    @cached_property
    def features(self) -> dict[str, Feature]:
        energy = self.info["energy"]
        return {x: self._parser.parse(x) for x in [*energy["features"], *energy["required"]]}

    def gam(self, prompts: Batch) -> Gam:
        energy = self.info["energy"]
        weighted, required = (
            tuple(self.features[x] for x in each)
            for each in (energy["weights"], energy["required"])
        )
        weights = tuple(energy["weights"].values())
        return Gam(self.prior.given(prompts), weighted, weights, required)

    def pool(self, name: str, prompts: Batch) -> Pool:
        stored = Pool.restore(self.bundle, name, self.device)
        return _shifted(stored, self.prior.given(prompts).log_prob(stored.batch))

    def over_prompts(self) -> tuple[LogEnergy, Pool]:
        """An energy under which each prompt has about the same mass, and its validation sample."""
        gam, sample = self.gam(self.prior.prompts), self.pool("validation", self.prior.prompts)
        log_z = torch.tensor(self.info["log_z"], dtype=torch.float64, device=self.device)

        def scale(batch: Batch) -> Tensor:
            assert batch.context is not None
            return log_z[batch.context.index]

        sample = replace(sample, log_energy=sample.log_energy - scale(sample.batch))
        return lambda batch: gam(batch) - scale(batch), sample

    def check_features(self) -> None:
        if "validation" not in self.bundle.info:  # the run came without its private file
            return
        known = Pool.restore(self.bundle, "validation", self.device)
        found = self.gam(self.prior.prompts).log_tilt(known.batch[:32])
        require(
            torch.allclose(found, known.log_energy[:32], rtol=1e-5, atol=1e-2),
            "the energy or a feature has changed since this run was trained",
        )

    def twist(self, seed: int, automata: bool = True) -> LmTwisted:
        """Before any training."""
        table = TwistTable.blank(len(self.prior.classes) - 1, self.prior.max_length)
        if automata and self.info["automaton_states"]:
            table = TwistTable(**self._tensors("table"))
        return LmTwisted(self.prior, table, self._inputs, seed)

    def trained(self) -> LmPolicy:
        stored, tensors = self.bundle.info["policy"], self._tensors("policy")
        policy: LmPolicy
        if stored["kind"] == LmTwisted.kind:
            policy = self.twist(0, automata=tensors["table.rises"].shape[1:] != (1, 1))
            policy.is_calibrated = stored["is_calibrated"]
        else:
            policy = LmTuned(self.prior, stored["lora_rank"], 0)
            require(policy.names == stored["names"], "transformers now names the weights otherwise")
        policy.load_state_dict(tensors)
        return policy
