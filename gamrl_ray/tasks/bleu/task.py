"""The translation task."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, cast

import numpy as np
import torch
from scipy.special import softmax
from typing_extensions import TypedDict

from gamrl_ray.algorithms.conditional import ALGORITHMS, Reinforce
from gamrl_ray.energy.target import Target, Term
from gamrl_ray.errors import require
from gamrl_ray.features.feature import Feature, measure_all
from gamrl_ray.models.network import MAX_HIDDEN
from gamrl_ray.models.translator import Translator
from gamrl_ray.options import option
from gamrl_ray.results.layout import Layout, Panel, Quantity
from gamrl_ray.results.records import Point, Replicate, example_table
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.splits import Splits, split
from gamrl_ray.storage import Bundle, Json, digest
from gamrl_ray.tasks.base import Outcome, Report, Task
from gamrl_ray.tasks.bleu.conditional_gam import FEATURES, conditional_terms, fit_weights
from gamrl_ray.tasks.bleu.corpus import Pair, read_pairs
from gamrl_ray.tasks.bleu.fine_tuning import SOURCES, Curves, pose, schedule_of
from gamrl_ray.tasks.bleu.numbers import generated_pairs
from gamrl_ray.tasks.bleu.pretraining import BATCH, pretrain
from gamrl_ray.tasks.bleu.scores import Bleu, Tokenizer
from gamrl_ray.tasks.bleu.subwords import Subwords
from gamrl_ray.tasks.bleu.translation import TextModel
from gamrl_ray.training.training import Training

CURVE_PAIRS = 200
GAM_PAIRS, GAM_SAMPLES = 1000, 16
# With less entropy than this a sentence, over nine samples in ten are one and the same.
COLLAPSED = 0.1


class Description(TypedDict):
    kind: Literal["translator"]
    # The GAM's features, whether λ depends on the source's length, and λ.
    tilt: Json
    metrics: Point


@dataclass(frozen=True)
class BleuTask(Task):
    """Translation: REINFORCE on sentence BLEU, or conditional DPG on a GAM."""

    name = "bleu"
    ALGORITHMS = ALGORITHMS
    algorithm_class = Reinforce
    size_name = "train_size"

    files: tuple[Path, ...] = option(
        (), "tab-separated pairs, or SOURCE TARGET; none gives a generated corpus", positional=True
    )
    validation: tuple[Path, ...] = option((), "validation pairs, in one file or two")
    test: tuple[Path, ...] = option((), "test pairs, in one file or two")
    split_seed: int = option(0, "seeds the held-out splits that are not given")
    subwords: int = option(3000, "most subwords, shared by source and target", least=10, most=10**6)
    hidden: int = option(128, "units in each LSTM", least=1, most=MAX_HIDDEN, tunes="prior")
    pretrain_updates: int | None = option(None, "20 epochs by default, at most 1,700", least=1)
    max_updates: int | None = option(
        None, "1 epoch by default, within 100 to 1,500", least=1, tunes="training"
    )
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
            searchable=["bleu_validation", "train_seconds"],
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
        features = [term.feature for term in self._terms(subwords)]
        weights = self._fit(prior, features, pairs[:GAM_PAIRS], stream(seed, "weights", device))
        generator = stream(seed, "energy", device)
        scores, samples = self._test_scores(prior, generator)
        metrics |= {f"{name.removesuffix('_policy')}_mle": value for name, value in scores.items()}
        metrics |= self._moments("prior", _measured(features, samples).mean(0))
        metrics |= self._moments(
            "data", _measured(features, [prior.references(self.splits.test)]).mean(0)
        )
        values = _sampled(prior, features, self.splits.test[:GAM_PAIRS], generator)
        shares = softmax(values @ weights, 1)
        metrics |= self._moments("ebm", shares.ravel() @ np.vstack(list(values)) / len(shares))
        tilt = {
            "features": self.feature,
            "by_length": self.weights == "by_length",
            "weights": weights,
        }
        bundle = Bundle({**Description(kind="translator", tilt=tilt, metrics=metrics)})
        subwords.store(bundle)
        prior.network.store(bundle, "prior")
        return bundle

    def _terms(self, subwords: Subwords) -> tuple[Term, ...]:
        return conditional_terms(self.feature, self.weights == "by_length", subwords)

    @staticmethod
    def _fit(
        prior: TextModel,
        features: list[Feature],
        pairs: list[Pair],
        generator: torch.Generator,
    ) -> list[float]:
        references = _measured(features, [prior.references(pairs)])
        return list(fit_weights(references, _sampled(prior, features, pairs, generator)).tolist())

    def _moments(self, source: str, means: np.ndarray) -> Point:
        return {f"moment_{source}:{k}": float(v) for k, v in zip(self.feature, means, strict=False)}

    def _test_scores(
        self, model: TextModel, generator: torch.Generator
    ) -> tuple[Point, list[Batch]]:
        pairs = self.splits.test
        samples = list(model.outputs(pairs, generator))
        return {
            "bleu_greedy": self._score(model, pairs, model.outputs(pairs, None)),
            "bleu_sampled": self._score(model, pairs, samples),
            "ce_policy": model.cross_entropy(pairs),
            "entropy_policy": model.entropy(pairs, generator),
        }, samples

    def _score(self, model: TextModel, pairs: list[Pair], outputs: Iterable[Batch]) -> float:
        return self._bleu.corpus(model.texts(outputs), [target for _, target in pairs])

    def _validate(self, model: TextModel, most: int | None, generator: torch.Generator) -> Point:
        pairs = self.splits.validation[:most]
        return {
            "bleu_validation": self._score(model, pairs, model.outputs(pairs, generator)),
            "entropy_policy": model.entropy(pairs[:CURVE_PAIRS], generator),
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
        shared, seed = cast(Description, prepared.info), replicate.seed
        target = Target(prior.network, self._terms(prior.subwords))
        target = target.with_weights(shared["tilt"]["weights"])
        problem = pose(prior, target, self.splits.subset(replicate.size, seed), self._bleu)
        updates = self.max_updates or min(1500, max(100, replicate.size // SOURCES))
        curves = Curves(
            problem,
            report,
            algorithm,
            lambda state: self._validate(policy, CURVE_PAIRS, state.curve_generator),
        )
        training = Training(problem, schedule_of(updates), algorithm.lr, seed, curves)
        policy = TextModel(cast(Translator, training.policy), prior.subwords)
        point, generator = algorithm.run(training), stream(seed, "evaluation", device)
        point |= self._validate(policy, None, generator)
        point |= curves.gradient_variance(training.state, min(32, updates + 1), generator)
        scores, samples = self._test_scores(policy, generator)
        collapsed = scores["entropy_policy"] < COLLAPSED
        metrics = shared["metrics"] | point | scores | {"collapsed": float(collapsed)}
        metrics |= self._moments("policy", _measured([*target.features.values()], samples).mean(0))
        model = prepared.without()
        policy.network.store(model, "policy")
        texts = prior.subwords.decode(samples[0][:3])
        examples = [[*pair, text] for pair, text in zip(self.splits.test, texts, strict=False)]
        tables = [
            example_table("Samples of π", ["source", "reference", "sample"], examples),
            example_table(
                "Weights",
                ["feature", "λ"],
                [[*each] for each in target.weights.items()],
                is_shareable=True,
            ),
            example_table("BLEU", ["signature"], [[self._bleu.signature]], is_shareable=True),
        ]
        warning = (
            f"the policy is nearly deterministic ({scores['entropy_policy']:.2g} nats a sentence), "
            "so it can hardly learn any more: try --entropy-bonus"
        )
        return Outcome(metrics, model, tables, [warning] if collapsed else [])


def _measured(features: list[Feature], batches: Iterable[Batch]) -> np.ndarray:
    return torch.cat([measure_all(features, each) for each in batches]).contiguous().cpu().numpy()


def _sampled(
    prior: TextModel, features: list[Feature], pairs: list[Pair], generator: torch.Generator
) -> np.ndarray:
    """φ of the prior's samples, as `[pair, sample, feature]`."""
    outputs = prior.outputs([pair for pair in pairs for _ in range(GAM_SAMPLES)], generator)
    return _measured(features, outputs).reshape(len(pairs), GAM_SAMPLES, -1)
