"""A language model's GAM and policies, from a bundle that holds none of the model's weights."""

from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Literal, NotRequired

import torch
from torch import Tensor
from typing_extensions import TypedDict

from gamrl_ray.checkpoints import tensors_in
from gamrl_ray.energy.guide import GuideSettings, LmGuide
from gamrl_ray.energy.target import Target, Term
from gamrl_ray.energy.token_scores import TokenScores
from gamrl_ray.errors import require
from gamrl_ray.evaluation.description import GamDescription
from gamrl_ray.evaluation.rewards import judged
from gamrl_ray.evaluation.stored import restore_terms
from gamrl_ray.features.feature import Feature
from gamrl_ray.features.specs import (
    Resources,
    fields_in,
    names_a_function,
    parse_feature,
    parse_reward,
)
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.classes import TokenClasses
from gamrl_ray.models.pretrained.guided import Guided
from gamrl_ray.models.pretrained.markov import MarkovModel
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.snapshots import Snapshot
from gamrl_ray.models.pretrained.tokenizer import tokenizer_of
from gamrl_ray.models.pretrained.tuned import LmTuned
from gamrl_ray.models.twists.heads import EmbeddingHead, GuidedHead, HeadScales
from gamrl_ray.models.twists.stored import restore_twisted
from gamrl_ray.models.twists.table import TwistTable
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch, Context, Prompt
from gamrl_ray.sequences.vocabulary import Codec
from gamrl_ray.storage import Bundle, validated
from gamrl_ray.tasks.lm.bank import recall, shifted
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
    # The fields that each has, as in `Prompt`, if any feature may name one.
    fields: NotRequired[list[str]]
    has_fields: NotRequired[bool]
    # How training made a row's prompt, which is the default for other files.
    column: NotRequired[str | None]
    prompt_template: NotRequired[str | None]
    reward: NotRequired[str | None]
    kl_coef: NotRequired[float]
    guide: NotRequired[GuideSettings]
    energy: GamDescription
    # An estimate of each prompt's log Z.
    log_z: list[float]
    metrics: Point
    warnings: list[str]


def description_of(bundle: Bundle) -> LmDescription:
    return validated(LmDescription, {"prompts": []} | bundle.info, "the run's model")


def store_guide(bundle: Bundle, guide: LmGuide) -> None:
    """Its automata are built again from the specs."""
    bundle.info["guide"] = asdict(guide.settings)
    bundle.add(
        "markov", {"log_tokens": guide.markov.log_tokens, "log_moves": guide.markov.log_moves}
    )
    bundle.add("scores", vars(guide.scores) if guide.scores else {})


def reward_term(
    spec: str | None, kl_coef: float, codec: Codec, resources: Resources
) -> Term | None:
    return Term(spec, parse_reward(spec, codec, resources), 1 / kl_coef) if spec else None


class StoredLm:
    """A bundle's contents, on the frozen model that it names."""

    def __init__(self, bundle: Bundle, snapshots: dict[str, Snapshot], base: Causal) -> None:
        self.bundle, self.device = bundle, base.embeddings.device
        self.info = info = description_of(bundle)
        self.tokenizer = tokenizer_of(snapshots[info["model"]], info["drops_first_space"])
        continues = not (info["chat"] or self.tokenizer.has_encoder)
        files, has_fields = info["energy"].get("files", {}), info.get("has_fields", False)
        self.resources = Resources(files, snapshots, has_fields, continues)
        fields = info.get("fields") or [""] * len(info["prompts"])
        self.prompts = list(map(Prompt, info["prompts"], fields))
        own = self._tensors("prior")
        classes = TokenClasses(own["classes"].long())
        self.prior = LmPrior(
            base, classes, self.contexts(self.prompts or [Prompt("")]), info["length"]
        )
        self._scales = HeadScales.of(self.prior, own["mean"], own["deviation"])

    def _tensors(self, group: str) -> dict[str, Tensor]:
        return tensors_in(self.bundle, group, self.device)

    @cached_property
    def _trained_tokens(self) -> dict[str, list[int]]:
        stored = self._tensors("validation").get("inputs")
        return (
            {}
            if stored is None
            else dict(zip(self.info["prompts"], Batch(stored).rows(), strict=True))
        )

    def contexts(self, prompts: list[Prompt]) -> Context:
        """Those that training had keep the tokens that the validation sample holds for them."""
        new = [each.text for each in prompts if each.text not in self._trained_tokens]
        tokens = self.tokenizer.prompts(new, self.info["chat"], self.info["length"])
        rows = self._trained_tokens | dict(zip(new, tokens.rows(), strict=True))
        return Context.of(Batch.of([rows[each.text] for each in prompts]).to(self.device), prompts)

    @property
    def fields(self) -> list[str]:
        """Those of a row that the features use."""
        energy = self.info["energy"]
        specs = [*energy["features"].values(), *energy["required"], self.info.get("reward") or ""]
        return (
            sorted({x for spec in specs for x in fields_in(spec)})
            if self.resources.has_fields
            else []
        )

    def parse(self, spec: str) -> Feature:
        return parse_feature(spec, self.tokenizer, self.resources)

    @property
    def reward(self) -> Term | None:
        own = self.info.get("reward"), self.info.get("kl_coef", 1.0)
        return reward_term(*own, self.tokenizer, self.resources)

    @cached_property
    def target(self) -> Target:
        return Target(self.prior, restore_terms(self.bundle, self.parse), reward=self.reward)

    @cached_property
    def guide(self) -> LmGuide | None:
        """It never calls the user's functions, so it imports none."""
        if "guide" not in self.info:
            return None
        unused = Feature(lambda batch: 0 * batch.lengths)
        terms = restore_terms(
            self.bundle, lambda x: unused if names_a_function(x) else self.parse(x)
        )
        reward = None if names_a_function(self.info.get("reward") or "") else self.reward
        classes, scores = self.prior.classes.of_token.cpu().numpy(), self.bundle.group("scores")
        markov = MarkovModel(classes, **self.bundle.group("markov"))
        own = markov, self.info["guide"], TokenScores(**scores) if scores else None
        return LmGuide(self.prior, Target(self.prior, terms, reward=reward), *own)

    @cached_property
    def guided(self) -> LmPrior:
        """What a twist stands on."""
        return Guided(self.prior, self.guide) if self.guide else self.prior

    @cached_property
    def cover(self) -> Model:
        """A proposal that meets the automata's requirements, and otherwise keeps to the prior."""
        if table := self._tensors("table"):
            own = TwistTable(**table)
            return Twisted(self.prior, own, EmbeddingHead(self._scales, own, 0))
        return cover_of(self.guided, self.prior)

    @cached_property
    def calibrated(self) -> Model | None:
        """Where the policy leans past p for a reward or a moment, a proposal that does not."""
        if self.guide is None or self.guide.settings.strength is None:
            return None
        return Guided(self.prior, self.guide.with_settings(strength=None))

    def relative_pool(self, name: str, prompts: list[Prompt]) -> Pool:
        """A stored sample that followed these prompts, with its log P and log q less log r."""
        pool = Pool.restore(self.bundle, name, self.device)
        assert pool.batch.context is not None
        context = replace(
            Context.of(pool.batch.context.inputs, prompts), index=pool.batch.context.index
        )
        return replace(pool, batch=Batch(pool.batch.packed, context))

    def pool(self, name: str, prompts: list[Prompt]) -> Pool:
        relative = self.relative_pool(name, prompts)
        recall(self.bundle, name, relative.batch, self.prior, self.guided)
        return shifted(relative, self.prior.log_prob(relative.batch))

    def reference(self, name: str) -> Reference:
        stored = self.bundle.info[name]
        pool = self.pool(name, [Prompt(*stored["prompt"])])
        proposal = self.cover.given(pool.batch.context and pool.batch.context.first(1))
        return Reference(pool, proposal, stored["threshold"])

    def problem(self, start: Model) -> Problem:
        """Each prompt has about the same mass in it."""
        log_z = torch.tensor(self.info["log_z"], dtype=torch.float64, device=self.device)

        def evened(name: str) -> Pool:
            pool = self.pool(name, self.prompts)
            assert pool.batch.context is not None
            return replace(pool, log_energy=pool.log_energy - log_z[pool.batch.context.index])

        target, validation = replace(self.target, log_z_by_context=log_z), evened("validation")
        judge = partial(judged, target, validation, isinstance(start, Twisted))
        return Problem(
            target,
            start,
            validation,
            energy_evaluations=self.bundle.info["draws"],
            bank=evened("bank") if "bank" in self.bundle.info else None,
            judge=judge if target.reward or self.calibrated else None,
        )

    def twist(self, seed: int, automata: bool = True) -> Twisted:
        """Before any training."""
        prior = self.guided if automata else self.prior
        table = TwistTable.blank(len(prior.classes), prior.max_length)
        return Twisted(prior, table, self._head(prior, table, seed))

    def _head(self, prior: LmPrior, table: TwistTable, seed: int = 0) -> EmbeddingHead:
        if isinstance(prior, Guided):
            return GuidedHead(
                self._scales, self._tensors("prior")["labels"], prior.max_length, seed
            )
        return EmbeddingHead(self._scales, table, seed)

    @cached_property
    def trained(self) -> Model:
        stored = self.bundle.info["policy"]
        if stored["kind"] == Twisted.kind:
            prior = self.guided if stored.get("prior") == Guided.kind else self.prior
            return restore_twisted(self.bundle, prior, partial(self._head, prior))
        policy = LmTuned(self.prior, stored["lora_rank"], 0)
        require(policy.names == stored["names"], "transformers now names the weights differently")
        policy.load_state_dict(self._tensors("policy"))
        return policy


def cover_of(guided: LmPrior, prior: LmPrior) -> LmPrior:
    """The same without its token scores."""
    if not (
        isinstance(guided, Guided) and isinstance(guide := guided.guide, LmGuide) and guide.covered
    ):
        return prior
    return guided if guide.scores is None else Guided(prior, replace(guide, scores=None))
