"""The translation task."""

import math
import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
import torch
from scipy.special import softmax

from gamrl_ray.errors import require
from gamrl_ray.layout import Layout, Panel, Quantity
from gamrl_ray.models.network import MAX_HIDDEN
from gamrl_ray.models.translator import Translator
from gamrl_ray.options import option
from gamrl_ray.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.splits import Splits, split
from gamrl_ray.storage import Bundle, Json, digest
from gamrl_ray.tasks.base import Outcome, Report, Task, exhibit
from gamrl_ray.tasks.bleu.algorithms import ALGORITHMS, Reinforce
from gamrl_ray.tasks.bleu.conditional_gam import FEATURES, Tilt, fit_weights
from gamrl_ray.tasks.bleu.corpus import Pair, read_pairs
from gamrl_ray.tasks.bleu.fine_tuning import SOURCES, FineTuning
from gamrl_ray.tasks.bleu.numbers import generated_pairs
from gamrl_ray.tasks.bleu.pretraining import BATCH, pretrain
from gamrl_ray.tasks.bleu.scores import Bleu, Tokenizer
from gamrl_ray.tasks.bleu.subwords import Subwords
from gamrl_ray.tasks.bleu.translation import TextModel

REPORTS, CURVE_PAIRS = 10, 200
GAM_PAIRS, GAM_SAMPLES = 1000, 16
# With less entropy than this a sentence, over nine samples in ten are one and the same.
COLLAPSED = 0.1


@dataclass(frozen=True)
class BleuTask(Task):
    """Translation: REINFORCE on sentence BLEU, or conditional DPG on a GAM."""

    name = "bleu"
    ALGORITHMS = ALGORITHMS
    added_options = ("bleu_tokenizer",)

    files: tuple[Path, ...] = option(
        (), "tab-separated pairs, or SOURCE TARGET; none gives a generated corpus", positional=True
    )
    validation: tuple[Path, ...] = option((), "validation pairs, in one file or two")
    test: tuple[Path, ...] = option((), "test pairs, in one file or two")
    split_seed: int = option(0, "seeds the held-out splits that are not given")
    subwords: int = option(3000, "most subwords, shared by source and target", least=10, most=10**6)
    hidden: int = option(128, "units in each LSTM", least=1, most=MAX_HIDDEN)
    pretrain_updates: int | None = option(None, "20 epochs by default, at most 1,700", least=1)
    max_updates: int | None = option(None, "1 epoch by default, within 100 to 1,500", least=1)
    feature: tuple[str, ...] = option(tuple(FEATURES), "the conditional GAM's features")
    weights: Literal["constant", "by_length"] = option("constant", "how λ depends on the source")
    bleu_tokenizer: Tokenizer = option(
        "13a", "sacrebleu's; Chinese needs zh, and Japanese ja-mecab or char"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.feature, "--feature needs at least one feature")
        for name in self.feature:
            require(name in FEATURES, f"unknown --feature {name!r}: bleu has {', '.join(FEATURES)}")

    @cached_property
    def splits(self) -> Splits[Pair]:
        pairs = read_pairs(self.files) if self.files else generated_pairs(25_000)
        given = [read_pairs(files) if files else None for files in (self.validation, self.test)]
        return split(pairs, lambda pair: pair[0], self.split_seed, 1000, *given)

    @cached_property
    def _bleu(self) -> Bleu:
        return Bleu(self.bleu_tokenizer)

    def cautions(self) -> list[str]:
        return self._bleu.doubts([target for _, target in self.splits.train[:1000]])

    def identity(self) -> Json:
        options = {k: v for k, v in super().identity().items() if k not in ("validation", "test")}
        return options | {"files": digest(vars(self.splits))}

    def default_sizes(self) -> tuple[int, ...]:
        return (len(self.splits.train) if self.files else 200,)

    def default_algorithms(self) -> tuple[str, ...]:
        return ("dpg_conditional", "reinforce", "reinforce_loo", "reinforce_value")

    def check(self, size: int, algorithm: Reinforce) -> None:
        self.splits.check_size(size)

    def layout(self) -> Layout:
        scores = {
            "bleu_greedy": "greedy BLEU",
            "bleu_sampled": "sampled BLEU",
            "ce_policy": "test CE",
            "entropy_policy": "entropy",
        }
        entropy = Quantity("entropy", "entropy_policy")
        variance = Quantity("gradient variance", "gradient_variance")
        return Layout(
            objective=Quantity("sampled validation BLEU", "bleu_validation"),
            minimise=False,
            size_label="pairs",
            ratios=[],
            panels=[
                Panel(name, label, name, {"pretrained": f"{name.removesuffix('_policy')}_mle"})
                for name, label in scores.items()
            ]
            + [Panel.of_moments(number, name) for number, name in enumerate(self.feature)],
            league=[Quantity(label, name) for name, label in scores.items()]
            + [Quantity(name, f"moment_policy:{name}") for name in self.feature]
            + [variance, Quantity("collapsed", "collapsed"), Quantity("seconds", "train_seconds")],
            baseline="reinforce",
            curves=[
                Quantity("reward", "reward"),
                entropy,
                variance,
                Quantity("V's error", "value_error"),
            ],
            notes=[
                f"BLEU is sacreBLEU's corpus score on the test pairs: {self._bleu.signature}",
                "CE is in nats a subword, the end token included. Entropy is in nats a sentence.",
            ],
        )

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        seed, pairs = replicate.seed, self.splits.subset(replicate.size, replicate.seed)
        subwords = Subwords.learn((side for pair in pairs for side in pair), self.subwords)
        start = TextModel(Translator(len(subwords), self.hidden, seed).to(device), subwords)
        updates = self.pretrain_updates or min(1700, 20 * math.ceil(len(pairs) / BATCH))
        started = time.perf_counter()
        prior = pretrain(start, pairs, self.splits.validation[:1000], updates, seed)
        metrics = {"pretrain_seconds": time.perf_counter() - started}
        tilt = self._fit_tilt(prior, pairs[:GAM_PAIRS], stream(seed, "weights", device))
        generator = stream(seed, "energy", device)
        scores, samples = self._test_scores(prior, generator)
        metrics |= {f"{name.removesuffix('_policy')}_mle": value for name, value in scores.items()}
        sources, references = zip(*self.splits.test, strict=True)
        metrics |= self._moments("prior", tilt.values(samples, sources).mean(0))
        metrics |= self._moments("data", tilt.values(references, sources).mean(0))
        repeated = [source for source in sources[:GAM_PAIRS] for _ in range(GAM_SAMPLES)]
        samples = prior.translate(repeated, generator)
        shares = softmax(tilt(samples, repeated).reshape(-1, GAM_SAMPLES), 1)
        metrics |= self._moments(
            "ebm", shares.ravel() @ tilt.values(samples, repeated) / len(shares)
        )
        bundle = Bundle({"kind": "translator", "tilt": asdict(tilt), "metrics": metrics})
        subwords.store(bundle)
        prior.network.store(bundle, "prior")
        return bundle

    def _fit_tilt(self, prior: TextModel, pairs: list[Pair], generator: torch.Generator) -> Tilt:
        tilt = Tilt(self.feature, self.weights == "by_length")
        sources, references = zip(*pairs, strict=True)
        repeated = [source for source in sources for _ in range(GAM_SAMPLES)]
        samples = tilt.design(prior.translate(repeated, generator), repeated)
        by_source = samples.reshape(len(pairs), GAM_SAMPLES, -1)
        return replace(
            tilt, weights=fit_weights(tilt.design(references, sources), by_source).tolist()
        )

    def _moments(self, source: str, means: np.ndarray) -> Point:
        return {f"moment_{source}:{k}": float(v) for k, v in zip(self.feature, means, strict=True)}

    def _test_scores(self, model: TextModel, generator: torch.Generator) -> tuple[Point, list[str]]:
        sources, references = zip(*self.splits.test, strict=True)
        samples = model.translate(sources, generator)
        return {
            "bleu_greedy": self._bleu.corpus(model.translate(sources, None), references),
            "bleu_sampled": self._bleu.corpus(samples, references),
            "ce_policy": model.cross_entropy(self.splits.test),
            "entropy_policy": model.entropy(sources, generator),
        }, samples

    def _validate(self, model: TextModel, most: int | None, generator: torch.Generator) -> Point:
        sources, references = zip(*self.splits.validation[:most], strict=True)
        return {
            "bleu_validation": self._bleu.corpus(model.translate(sources, generator), references),
            "entropy_policy": model.entropy(sources[:CURVE_PAIRS], generator),
        }

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Reinforce,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        prior = TextModel(Translator.restore(prepared, "prior", device), Subwords.restore(prepared))
        tilt, seed = Tilt(**prepared.info["tilt"]), replicate.seed
        tuning = FineTuning(
            prior, tilt, self.splits.subset(replicate.size, seed), algorithm, self._bleu, seed
        )
        updates = self.max_updates or min(1500, max(100, replicate.size // SOURCES))
        watching, started, recent = stream(seed, "curves", device), time.perf_counter(), []
        for done in range(1, updates + 1):
            recent.append(tuning.update((done - 1) / updates))
            if done == updates or done % math.ceil(updates / REPORTS) == 0:
                point = {name: fmean(each[name] for each in recent) for name in recent[0]}
                point |= self._validate(tuning.policy, CURVE_PAIRS, watching)
                report({"step": done} | point | tuning.gradient_variance(4, watching))
                recent.clear()
        point |= {"updates": updates, "train_seconds": time.perf_counter() - started}
        generator = stream(seed, "evaluation", device)
        point |= self._validate(tuning.policy, None, generator)
        point |= tuning.gradient_variance(min(32, updates + 1), generator)
        scores, samples = self._test_scores(tuning.policy, generator)
        sources, references = zip(*self.splits.test, strict=True)
        collapsed = scores["entropy_policy"] < COLLAPSED
        metrics = prepared.info["metrics"] | point | scores | {"collapsed": float(collapsed)}
        metrics |= self._moments("policy", tilt.values(samples, sources).mean(0))
        model = prepared.without()
        tuning.policy.network.store(model, "policy")
        examples = [list(row) for row in zip(sources, references, samples, strict=True)][:3]
        names = [*self.feature, *(f"{name} × log length" for name in self.feature)]
        exhibits = [
            exhibit("Samples of π", ["source", "reference", "sample"], examples),
            exhibit(
                "Weights", ["feature", "λ"], [[*x] for x in zip(names, tilt.weights, strict=False)]
            ),
            exhibit("BLEU", ["signature"], [[self._bleu.signature]]),
        ]
        warning = (
            f"the policy is nearly deterministic ({scores['entropy_policy']:.2g} nats a sentence), "
            "so it can hardly learn any more: try --entropy-bonus"
        )
        return Outcome(metrics, model, exhibits, [warning] if collapsed else [])
