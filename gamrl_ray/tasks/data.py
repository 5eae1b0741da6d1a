"""A GAM on the user's own sequences."""

import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

import torch

from gamrl_ray.energy.fitting import Estimator
from gamrl_ray.errors import UserError, require
from gamrl_ray.evaluation.assessment import Assessment
from gamrl_ray.evaluation.description import described, new_bundle
from gamrl_ray.evaluation.metrics import SAMPLES, Evaluation, assess_shared
from gamrl_ray.evaluation.stored import store_batches, store_texts
from gamrl_ray.features.feature import measure_all
from gamrl_ray.features.specs import (
    Resources,
    function_of,
    parse_feature,
    parse_moments,
    read_files,
)
from gamrl_ray.models.likelihood import fit_regularised
from gamrl_ray.models.model import Model
from gamrl_ray.models.network import MAX_HIDDEN, check_dimensions
from gamrl_ray.options import option
from gamrl_ray.results.layout import Layout, Panel, Quantity, Ratio
from gamrl_ray.results.model_files import keep_private
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import KEPT_TOKENS
from gamrl_ray.sequences.readers import Source, read_sequences
from gamrl_ray.sequences.splits import Splits, split_texts
from gamrl_ray.sequences.text import composed
from gamrl_ray.sequences.vocabulary import MAX_LENGTH, Unit, Vocabulary, tokenise
from gamrl_ray.storage import Bundle, Json, digest
from gamrl_ray.tasks.base import Needs
from gamrl_ray.tasks.matching.gam_recipe import GamRecipe
from gamrl_ray.tasks.matching.layout import KL_COLUMNS, TARGET_CE, VALIDATION_CE, layout
from gamrl_ray.tasks.matching.task import MAX_TOKENS, MatchingTask, check_tokens
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.problem import Traits
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.user_code.fingerprints import fingerprint, modules_of

MOST_HELD_OUT, FEWEST_CALLS = 2000, 2000


@dataclass(frozen=True)
class DataTask(MatchingTask, Source):
    """A prior and a GAM fitted to your sequences, and a policy that samples the GAM."""

    name = "data"
    prefers_twist = True
    size_name = "train_size"

    feature: tuple[str, ...] = option((), "features to match to the data, as in contains:CACGTG")
    moment: tuple[str, ...] = option((), "features with a target of yours, as in ends:a=0.5")
    require: tuple[str, ...] = option((), "features that no sequence may have at 0")
    tokens: Unit = option("characters", "what a token is")
    split_seed: int = option(0, "seeds the validation and test splits")
    hidden: int = option(64, "units in the network", least=1, most=MAX_HIDDEN, tunes="prior")
    estimator: Estimator = option("snis", "how the fit of λ estimates the GAM's moments")
    _: KW_ONLY
    max_calls: int | None = option(
        None, "samples that a run may give each feature, for a slow one", least=FEWEST_CALLS
    )

    def cautions(self) -> list[str]:
        symbols = {symbol.upper() for symbol in self._recipe.vocabulary.symbols}
        return [
            f"{spec} also matches the reverse complement, and RNA has one strand: use rna:"
            for spec in self._specs
            if re.match("(not:)*dna:", spec) and "U" in symbols and "T" not in symbols
        ]

    @cached_property
    def splits(self) -> Splits[str]:
        reading = read_sequences(self)
        for number, text in enumerate(reading.texts, 1):
            if len(text) > MAX_LENGTH and (length := len(tokenise(text, self.tokens))) > MAX_LENGTH:
                where = f"{self.file}, record {number}"
                raise UserError(f"{where}: {length:,} tokens, and the limit is {MAX_LENGTH:,}")
        require(
            self.tokens == "words" or not all(set(x[1::2]) == {" "} for x in reading.texts),
            f"{self.file} has a space between all its symbols: use --tokens words",
        )
        parts = [
            [" ".join(text.split()) for text in part] if self.tokens == "words" else part
            for part in reading.parts or [reading.texts]
        ]
        return split_texts(parts, self.split_seed, MOST_HELD_OUT)

    @property
    def _texts(self) -> list[str]:
        return self.splits.train + self.splits.validation + self.splits.test

    @cached_property
    def _longest(self) -> int:
        return max(len(tokenise(text, self.tokens)) for text in self._texts)

    @cached_property
    def _recipe(self) -> GamRecipe:
        vocabulary = Vocabulary.covering(self._texts, self.tokens)
        check_dimensions(len(vocabulary), self._longest)
        targets = parse_moments(self.moment)
        specs = {spec: spec for spec in [*map(composed, self.feature), *targets]}
        required = tuple(map(composed, self.require))
        require(specs or required, "give at least one --feature, --moment or --require")
        files = read_files([*specs, *required])
        for spec in [*specs, *required]:
            parse_feature(spec, vocabulary, Resources(files))
        # Three samples of p take half of a budget, the figures 15%, and training the rest.
        calls = self.max_calls or 3_000_000
        sizes = min(5000, calls // 20), min(500_000, calls // 6)
        return GamRecipe(
            vocabulary, specs, targets, required, self.estimator, *sizes, self._longest, files
        )

    @property
    def _specs(self) -> list[str]:
        return list(dict.fromkeys([*self._recipe.specs, *self._recipe.required]))

    def identity(self) -> Json:
        vocabulary = self._recipe.vocabulary
        probe = vocabulary.encode(self.splits.train[:200])
        code = {
            spec: fingerprint(function, parse_feature(spec, vocabulary).measure(probe).tolist())
            for spec in self._specs
            if (function := function_of(spec))
        }
        options = {k: v for k, v in super().identity().items() if k not in vars(Source(self.file))}
        options |= {"files": digest(self._recipe.files)} if self._recipe.files else {}
        return options | {"file": digest(vars(self.splits)), "code": code}

    def needs(self) -> Needs:
        return Needs(modules_of(*map(function_of, self._specs)))

    def default_sizes(self) -> tuple[int, ...]:
        return (min(len(self.splits.train), MAX_TOKENS // self._longest),)

    def algorithms(self) -> Mapping[str, Algorithm]:
        # Larger steps add more noise to a prior that is close to p than the features correct.
        return self.with_lr_up_to(4e-3)

    def default_schedule(self) -> Schedule:
        return Schedule(max_updates=2200, round_updates=50, target_ess=2400, linear_decay=True)

    def twisted_schedule(self) -> Schedule:
        """Short sequences take more updates, since each has fewer tokens to learn from."""
        rounds = min(max(300 // self._longest, 5), 20)
        return Schedule(100 * rounds, round_updates=100, target_ess=3200, linear_decay=True)

    def schedule(self, algorithm: Algorithm | None = None) -> Schedule:
        schedule = super().schedule(algorithm)
        if self.max_calls is None:
            return schedule
        draws = min(schedule.max_draws, self.max_calls // 40)
        updates = min(schedule.round_updates, math.ceil(2 * draws / schedule.batch_size))
        return replace(
            schedule,
            max_draws=draws,
            round_updates=updates,
            own_samples=min(schedule.own_samples, draws // 4),
            max_evaluations=self.max_calls // 4,
        )

    def traits(self) -> Traits:
        bounded = not any(map(function_of, self._recipe.specs))
        return Traits(bounded, positive=not self.require, fitted_to_data=True)

    def masks_every_zero(self) -> bool:
        recipe = self._recipe
        return all(recipe.parse(spec).automaton for spec in recipe.required)

    def check(self, size: int, algorithm: Algorithm) -> None:
        super().check(size, algorithm)
        self.splits.check_size(size)
        check_tokens(size, self._longest)

    def layout(self) -> Layout:
        dpg = ("dpg_off", "ce_policy")
        moments = [Quantity(spec, f"moment_policy:{spec}") for spec in self._specs]
        return layout(
            # Data says nothing of an energy that was told to differ from the data.
            objective=TARGET_CE if self.moment or self.require else VALIDATION_CE,
            size_label="|D|",
            ratios=[
                Ratio("ce_dpg_over_distill", "CE dpg / distill", dpg, ("distill", "ce_policy")),
                Ratio("ce_dpg_over_prior", "CE dpg / r", dpg, (None, "ce_prior")),
                Ratio("ce_dpg_over_ebm", "CE dpg / GAM", dpg, (None, "ce_ebm")),
            ],
            panels=[
                Panel("ce", "Test CE", "ce_policy", {"r": "ce_prior", "GAM": "ce_ebm"}),
                *(Panel.of_moments(number, spec) for number, spec in enumerate(self._specs)),
            ],
            comparison=[
                Quantity("test CE", "ce_policy"),
                *KL_COLUMNS,
                *moments,
                Quantity("copied from D", "copied"),
                Quantity("not in the file", "novel"),
            ],
            notes=["CE is in nats a token, the end token included, and KL in nats a sequence."],
        )

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        recipe, seed = self._recipe, replicate.seed
        parts = self.splits.subset(replicate.size, seed), self.splits.validation, self.splits.test
        data, validation, test = (recipe.vocabulary.encode(part).to(device) for part in parts)
        bundle = new_bundle(recipe.vocabulary)
        store_batches(bundle, data=data, validation=validation, test=test)
        store_texts(bundle, self._texts)
        # A prior that has learned its data by heart repeats it in the reference sample.
        keep_private(bundle, "file", "reference")
        if replicate.size == self.default_sizes()[0] < len(self.splits.train):
            described(bundle)["warnings"].append(
                f"D has {replicate.size:,} of the {len(self.splits.train):,} training records, "
                f"since the limit is {MAX_TOKENS:,} tokens"
            )
        fitter = recipe.fitter(data)
        values = measure_all(list(fitter.features.values()), data).T
        described(bundle)["warnings"] += [
            f"{name} is constant on D, at {float(row[0]):g}"
            for name, row in zip(fitter.features, values, strict=True)
            if row.min() == row.max()
        ]
        shape = len(recipe.vocabulary), self._longest, self.hidden
        prior = fit_regularised(self.network_class(), *shape, data, validation, seed)
        generator = stream(seed, "weights", device)
        recipe.store(bundle, fitter.fit(prior, generator), generator)
        del prior, data, validation, test  # the evaluation restores its own
        evaluation = self.evaluation(bundle, replicate, device)
        described(bundle)["metrics"] = assess_shared(evaluation, generator)
        return bundle

    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        evaluation = self._recipe.evaluation(prepared, device)
        if self.max_calls is None:
            return evaluation
        samples = min(SAMPLES, self.max_calls // 20)
        return replace(evaluation, samples=samples, has_call_budget=True)

    def extra_metrics(
        self, policy: Model, found: Assessment, replicate: Replicate, generator: torch.Generator
    ) -> Point:
        n, known = min(SAMPLES, KEPT_TOKENS // self._longest), set(self._texts)
        texts = self._recipe.vocabulary.decode(
            policy.sample(n, stream(replicate.seed, "novelty", policy.device))
        )
        return {"novel": sum(text not in known for text in texts) / n}
