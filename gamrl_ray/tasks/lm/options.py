"""The lm task's options, and what follows from them before a model is loaded."""

import random
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch

from gamrl_ray.errors import require
from gamrl_ray.features.feature import Feature, measure_all
from gamrl_ray.features.specs import (
    Resources,
    classifier_of,
    fields_in,
    names_a_function,
    parse_feature,
    parse_moments,
    read_files,
)
from gamrl_ray.models.pretrained.loading import parameter_count
from gamrl_ray.models.pretrained.snapshots import Access, Snapshot
from gamrl_ray.models.pretrained.tokenizer import Tokenizer, tokenizer_of
from gamrl_ray.options import argument, option
from gamrl_ray.seeding import CPU
from gamrl_ray.sequences.batch import Batch, Context, Prompt
from gamrl_ray.sequences.prompts import read_rows
from gamrl_ray.sequences.readers import Format, Source, format_of, header_option, read_texts
from gamrl_ray.sequences.tables import Header
from gamrl_ray.sequences.text import composed, read_lines
from gamrl_ray.storage import Json, digest
from gamrl_ray.tasks.lm.stored import Precision
from gamrl_ray.tasks.matching.base import DistributionTask
from gamrl_ray.user_code.fingerprints import fingerprint
from gamrl_ray.user_code.importing import import_function

MAX_LENGTH, MAX_PROMPTS, UNSEEN_SHARE = 1024, 100_000, 0.2
KL_COEF = 0.1
PROBE = ("", "She said: it was 7.", " a b\n")


@dataclass(frozen=True)
class LmOptions(DistributionTask):
    model: str = argument("a language model: its id on the Hugging Face hub, or a folder")
    length: int = option(16, "the cap on new tokens", least=1, most=MAX_LENGTH)
    prompt: str = option("", "what every sample follows")
    prompts: Path | None = option(None, "or a file of prompts; a fifth is held out")
    require: tuple[str, ...] = option((), "features that no text may have at 0, as in word:amazing")
    moment: tuple[str, ...] = option((), "features with a target of yours, as in word:she=0.5")
    feature: tuple[str, ...] = option((), "features to match to the examples")
    examples: Path | None = option(None, "a file of example texts")
    _: KW_ONLY
    reward: str | None = option(None, "score:MODEL:LABEL or module:function, to tilt the model by")
    kl_coef: float = option(
        KL_COEF, "β: the reward that a nat of KL from the prior costs", least=1e-6
    )
    prompt_template: str | None = option(None, "each row's prompt, with {name} for its fields")
    # Not a setting to search, since each kind has a learning rate and a memory of its own.
    policy: Literal["auto", "twisted", "lora", "copy"] = option(
        "auto", "a twist, adapters or all weights; auto is a twist, but lora for RL on a reward"
    )
    lora_rank: int = option(8, "of LoRA's adapters", least=1, most=1024, tunes="training")
    column: str | None = option(None, "of those files: a name, a number, or a key like prompt.text")
    format: Format = option("auto", "of those files; by default the suffix tells")
    header: Header = header_option()
    chat: bool | None = option(
        None, "use the chat template; by default if the model is tuned for it"
    )
    precision: Precision = option("auto", "of a twist's frozen model; auto is bfloat16 on a GPU")
    revision: str | None = option(None, "a branch or a commit on the hub")
    model_cache: Path | None = option(None, "where models are downloaded to and found")
    trust_remote_code: bool = option(False, "let a model run code of its own")
    allow_pickle: bool = option(False, "load pickled weights, which can run code")

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", str(self.model))
        super().__post_init__()
        require(self.specs, "give at least one --feature, --moment, --require or --reward")
        require(self.reward or self.kl_coef == KL_COEF, "--kl-coef goes with --reward")
        require(
            self.prompts or self.prompt_template is None, "--prompt-template goes with --prompts"
        )
        require(not (self.prompt and self.prompts), "give either --prompt or --prompts")
        require(self.prompts or self.examples or not self.column, "--column goes with a file")
        require(bool(self.feature) == bool(self.examples), "--feature and --examples go together")

    @property
    def weighted_specs(self) -> list[str]:
        return list(dict.fromkeys([*map(composed, self.feature), *parse_moments(self.moment)]))

    @property
    def required_specs(self) -> list[str]:
        return list(map(composed, self.require))

    @property
    def specs(self) -> list[str]:
        return list(dict.fromkeys([*self.feature_specs, *filter(None, [self.reward])]))

    @property
    def feature_specs(self) -> list[str]:
        return list(dict.fromkeys(self.weighted_specs + self.required_specs))

    @property
    def fields(self) -> list[str]:
        """Those of a row that the features use."""
        return (
            sorted({name for spec in self.specs for name in fields_in(spec)})
            if self.prompts
            else []
        )

    @cached_property
    def resources(self) -> Resources:
        files, continues = (
            read_files(self.specs, bool(self.prompts)),
            not (self.uses_chat or self.tokenizer.has_encoder),
        )
        return Resources(files, self.snapshots, bool(self.prompts), continues)

    @property
    def varies_by_prompt(self) -> bool:
        return any(each.given for each in self.parsed(self.specs).values())

    @cached_property
    def snapshots(self) -> dict[str, Snapshot]:
        """Found once, by the driver, so that workers need no internet."""
        cache = Path(self.model_cache) if self.model_cache else None
        access = Access(cache, self.trust_remote_code, self.allow_pickle)
        found = {self.model: Snapshot.find(self.model, self.revision, access)}
        parameter_count(found[self.model])  # which refuses another kind of model
        classifiers = filter(None, map(classifier_of, self.specs))
        return {name: Snapshot.find(name, None, access) for name in classifiers} | found

    @property
    def tokenizer(self) -> Tokenizer:
        is_prompted = bool(self.prompts or self.prompt.strip(" "))
        return tokenizer_of(self.snapshots[self.model], self.uses_chat or not is_prompted)

    @property
    def uses_chat(self) -> bool:
        plain = tokenizer_of(self.snapshots[self.model])
        return plain.is_tuned_for_chat if self.chat is None else self.chat and bool(plain.template)

    def cautions(self) -> list[str]:
        is_unused = self.chat is None and self.tokenizer.template and not self.uses_chat
        unused = (
            f"{self.model} seems to be a base model, so its chat template is unused: see --chat"
        )
        return [unused] if is_unused and (self.prompt or self.prompts) else []

    def _source(self, path: Path) -> Source:
        """With two files, one that is plain lines has no use for --column."""
        source = Source(path, self.column, self.format, header=self.header)
        if self.prompts and self.examples:
            is_plain = format_of(replace(source, column=None), read_lines(path)) == "lines"
            source = replace(source, column=None) if is_plain else source
        return source

    def parsed(self, specs: list[str]) -> dict[str, Feature]:
        return {spec: parse_feature(spec, self.tokenizer, self.resources) for spec in specs}

    @cached_property
    def split_prompts(self) -> tuple[list[Prompt], list[Prompt]]:
        """Those for training, and those that it never sees. They are the same for every seed."""
        texts = [Prompt(self.prompt)]
        if self.prompts:
            rows = read_rows(self._source(self.prompts), self.prompt_template, self.fields)
            texts = sorted({row.prompt for row in rows})
        require(len(texts) <= MAX_PROMPTS, f"{self.prompts} is past {MAX_PROMPTS:,} prompts")
        self.contexts(texts)  # which refuses one that is too long
        random.Random("prompts").shuffle(texts)
        unseen = max(round(UNSEEN_SHARE * len(texts)), len(texts) > 1)
        return texts[unseen:], texts[:unseen]

    def contexts(self, prompts: list[Prompt], device: torch.device = CPU) -> Context:
        tokens = self.tokenizer.prompts(
            [each.text for each in prompts], self.uses_chat, self.length
        )
        return Context.of(tokens.to(device), prompts)

    def _encoded(self, texts: list[str]) -> Batch:
        return Batch.of([self.tokenizer.tokens_of(text)[: self.length] for text in texts])

    @cached_property
    def example_moments(self) -> dict[str, float]:
        """Of each example's first `length` tokens, since no sample has more."""
        if not self.examples:
            return {}
        require(not self.varies_by_prompt, "--examples have no prompts, which a feature needs")
        features = self.parsed(self.feature_specs)
        examples = self._encoded(read_texts(self._source(self.examples)).texts)
        means = measure_all([*features.values()], examples).mean(0)
        return dict(zip(features, means.tolist(), strict=True))

    @property
    def targets(self) -> dict[str, float]:
        known = self.example_moments | parse_moments(self.moment)
        return {spec: known[spec] for spec in self.weighted_specs}

    @property
    def _adjustments(self) -> list[str]:
        """What makes the prior or the text differ from the model's own reading of the prompts."""
        template = self.tokenizer.template * self.uses_chat
        made = {
            "fixed date": "strftime_now" in template,
            "no reasoning": "think" in template,
            "no last space": any(x.text.endswith(" ") for each in self.split_prompts for x in each),
            "no first space": self.tokenizer.drops_first_space,
        }
        return [name for name, is_made in made.items() if is_made]

    def identity(self) -> Json:
        apart: tuple[str, ...] = (
            "prompts",
            "examples",
            "model_cache",
            "trust_remote_code",
            "allow_pickle",
        )
        apart += "column", "format", "header", "prompt_template"
        apart += () if self.reward else ("reward", "kl_coef")
        options = {k: v for k, v in super().identity().items() if k not in apart}
        if self.policy == "auto" and not self.reward:
            options["policy"] = "twisted"
        options |= {"files": digest(self.resources.files)} if self.resources.files else {}
        options["chat"] = self.uses_chat if self.tokenizer.template else self.chat is not False
        options |= {"adjustments": self._adjustments} if self._adjustments else {}
        probe, features = self._encoded(list(PROBE)), self.parsed(self.specs)
        code = {x: snapshot.revision for x, snapshot in self.snapshots.items() if x != self.model}
        for spec in filter(names_a_function, self.specs):
            # A reward may refuse texts that no model would write.
            values = [] if spec == self.reward else features[spec].measure(probe).tolist()
            code[spec] = fingerprint(import_function(spec), values)
        own = self.snapshots[self.model]
        found = {"model": Path(own.name).name, "revision": own.revision, "code": code}
        prompts = [[x if x.fields else x.text for x in each] for each in self.split_prompts]
        return options | found | {"file": digest([prompts, self.example_moments])}
