"""Using a trained run: sampling, scoring and translating."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast, get_args

from torch import Tensor

from gamrl_ray.console import say
from gamrl_ray.errors import UserError, require
from gamrl_ray.evaluation import stored
from gamrl_ray.features.calls import remembering_calls
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.inference.smc import Smc
from gamrl_ray.models.devices import choose_device, run_conditions
from gamrl_ray.models.pretrained.snapshots import library
from gamrl_ray.models.sampler import Sampler
from gamrl_ray.models.translator import Translator
from gamrl_ray.results.records import Record
from gamrl_ray.runs.processor import PolicyLogits
from gamrl_ray.runs.rows import RowSampler, Served
from gamrl_ray.runs.single import run_alone
from gamrl_ray.runs.stored_models import StoredLanguageModel, StoredModels, StoredNetworks
from gamrl_ray.runs.target import TargetSamplers
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch, Prompt
from gamrl_ray.sequences.text import composed
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Task
from gamrl_ray.tasks.bleu.subwords import Subwords
from gamrl_ray.tasks.bleu.translation import TextModel
from gamrl_ray.tasks.custom import EnergyTask
from gamrl_ray.user_code.trust import Trust

ModelName = Literal["target", "policy", "prior"]


@dataclass(frozen=True)
class Filtered:
    """Samples from quasi-rejection, with estimates of its cost and of what it leaves."""

    sequences: list[str]
    acceptance: float
    total_variation: float
    # False where the estimates rest on too small an effective sample.
    trusted: bool


@dataclass(frozen=True)
class Resampled:
    """Samples from SMC, with the log of its mean estimate of Z, and the standard error of that."""

    sequences: list[str]
    log_z: float
    log_z_error: float
    batch: Batch = field(default=Batch.of([]), repr=False, compare=False)


@contextmanager
def _using_models() -> Iterator[None]:
    with run_conditions(threads=None), remembering_calls():
        yield


def _finite(values: Tensor) -> list[float | None]:
    return [x if math.isfinite(x) else None for x in values.tolist()]


class Run:
    """A finished run, from `train` or `load_run`."""

    def __init__(
        self,
        record: Record,
        bundle: Bundle | None,
        device: str = "auto",
        trust: Trust | None = None,
        model_cache: str | Path | None = None,
        log_energy: LogEnergy | None = None,
    ) -> None:
        """`trust` is for a run from a file. `log_energy` is the task's own, which no file holds."""
        self._log_energy = log_energy
        # By the function that was given for the energy, if any.
        self._targets: dict[LogEnergy | None, TargetSamplers] = {}
        self._defaults: dict[LogEnergy | None, ModelName] = {}
        self._trust, self._admitted = trust, set[str]()
        self.record, self._bundle, self._device = record, bundle, choose_device(device)
        self._model_cache = Path(model_cache) if model_cache else None

    @property
    def metrics(self) -> dict[str, float | None]:
        return self.record.metrics

    @property
    def is_language_model(self) -> bool:
        return self._bundle is not None and self._bundle.info.get("kind") == "lm"

    @property
    def language_model(self) -> StoredLanguageModel:
        require(self.is_language_model, "only a run of the lm task takes a prompt")
        return cast(StoredLanguageModel, self.stored)

    def given(self, prompt: str | Json | Prompt) -> "Run":
        """A language model's run under another prompt, or under a row of fields."""
        stored, other = self.language_model, copy.copy(self)
        other.stored = stored.given(
            prompt if isinstance(prompt, Prompt) else stored.prompt_of(prompt)
        )
        other._targets, other._defaults = {}, {}
        return other

    def logits_processor(self, prompts: Sequence[str | Json] | None = None) -> Any:
        """For transformers' `generate`, which then samples the policy.

        Give the batch's `prompts` or rows where features use fields, or the model has an encoder.
        """
        stored = self.language_model
        processor = PolicyLogits(
            stored.lm, None if prompts is None else list(map(stored.prompt_of, prompts))
        )
        return library("transformers").LogitsProcessorList([processor])

    def serve(
        self, prompts: Sequence[Prompt], n: int, model: ModelName | None, seed: int
    ) -> Iterator[Served]:
        """`n` samples for each prompt."""
        require(n >= 0, f"the number of samples must be at least 0, not {n}")
        lm, any_prompt = self.language_model.lm, self.given(Prompt(""))
        with _using_models():
            model = model or any_prompt._default_model(None)
            target = any_prompt.target().energy if model == "target" else None
        own = lm.prior if model == "prior" else (model == "target" and lm.calibrated) or lm.trained
        served = RowSampler(lm, own, target, stream(seed, "sampling", self._device)).serve(
            prompts, n
        )
        for _ in prompts:
            with _using_models():
                each = next(served)
            yield each

    @cached_property
    def stored(self) -> StoredModels:
        if not self.is_language_model:
            return StoredNetworks(self._stored("sequences"), self._device, self._admit)
        is_trusted = self._trust.vouches_for if self._trust else lambda name: True
        own = self._stored("lm"), self._device, self._admit
        return StoredLanguageModel(*own, is_trusted, self._model_cache)

    def sample(
        self,
        n: int,
        model: ModelName | None = None,
        seed: int = 0,
        particles: int | None = None,
        log_energy: LogEnergy | None = None,
    ) -> list[str]:
        """By default of the target p, wherever the run has its energy and aimed at it."""
        if particles is not None:
            require(model != "prior", "--particles works on the policy, not on --model prior")
            return self.smc(n, particles, seed, log_energy).sequences
        batches = self.draw(self.sampler(model, log_energy), n, seed)
        return [text for batch in batches for text in self.stored.codec.decode(batch)]

    @_using_models()
    def sampler(
        self, model: ModelName | None = None, log_energy: LogEnergy | None = None
    ) -> Sampler:
        if model is None and log_energy not in self._defaults:
            self._defaults[log_energy] = self._default_model(log_energy)
        model = model or self._defaults[log_energy]
        require(
            model in get_args(ModelName),
            f"the model must be target, policy or prior, not {model!r}",
        )
        return self.target(log_energy).default if model == "target" else self.stored.model(model)

    def _default_model(self, log_energy: LogEnergy | None) -> ModelName:
        self.stored.model("policy")  # whose own faults have no way round
        try:
            require(
                self.record.aims_at_target, f"{self.record.setting.algorithm} does not aim at p"
            )
            self.target(log_energy)
        except UserError as error:
            if log_energy is not None and self.record.aims_at_target:
                raise
            say(f"warning: these are samples of the policy, not of the target p, since {error}")
            return "policy"
        return "target"

    @_using_models()
    def target(self, log_energy: LogEnergy | None = None) -> TargetSamplers:
        if log_energy not in self._targets:
            energy = self.stored.target(log_energy or self._log_energy)
            self._targets[log_energy] = TargetSamplers(
                self.stored, self.stored.model("policy"), energy
            )
        return self._targets[log_energy]

    def draw(self, sampler: Sampler, n: int, seed: int) -> Iterator[Batch]:
        """A bounded number at a time."""
        require(n >= 0, f"the number of samples must be at least 0, not {n}")
        generator = stream(seed, "sampling", self._device)
        for start in range(0, n, self.stored.chunk):
            with _using_models():
                batch = sampler.sample(min(self.stored.chunk, n - start), generator)
            yield batch

    @_using_models()
    def details(
        self, batch: Batch, sampler: Sampler | Tensor | None, energy: LogEnergy | None
    ) -> list[Json]:
        """Each sample's `text`, `tokens`, `log_prob` under the sampler and `log_energy`.

        In the sampler's place, the log-probabilities may be given.
        """
        stored = self.stored
        ids = [
            [token + stored.offset for token in row]
            + [stored.ends[0]] * (len(row) < stored.max_length)
            for row in batch.rows()
        ]
        columns: Json = {"text": stored.codec.decode(batch), "tokens": ids}
        scores = (
            sampler if sampler is None or isinstance(sampler, Tensor) else sampler.log_prob(batch)
        )
        columns["log_prob"] = [None] * len(batch) if scores is None else _finite(scores)
        if energy is not None:
            columns["log_energy"] = _finite(energy(batch))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    @_using_models()
    def score(
        self,
        sequences: Sequence[str | Sequence[int]],
        model: ModelName = "policy",
        log_energy: LogEnergy | None = None,
    ) -> list[float]:
        """Log-probabilities in nats of texts, or of `tokens`; -inf past the model's length cap."""
        stored, sampler, scores = self.stored, self.sampler(model, log_energy), list[float]()
        for start in range(0, len(sequences), stored.chunk):
            rows = []
            for number, each in enumerate(sequences[start : start + stored.chunk], start + 1):
                try:
                    rows.append(self._tokens(each, len(stored.codec))[: stored.max_length + 1])
                except UserError as error:
                    raise UserError(f"sequence {number}: {error}") from None
            scores += sampler.log_prob(Batch.of(rows).to(self._device)).tolist()
        return scores

    def _tokens(self, sequence: str | Sequence[int], symbols: int) -> list[int]:
        stored = self.stored
        if isinstance(sequence, str):
            ids = [token + stored.offset for token in stored.codec.tokens_of(composed(sequence))]
        else:
            ids = list(sequence)
            require(all(isinstance(x, int) for x in ids), "its tokens are not whole numbers")
        ids = ids[:-1] if ids and ids[-1] in stored.ends else ids
        require(not set(ids) & set(stored.ends), "it goes on after an end token")
        require(
            all(0 <= x - stored.offset < symbols for x in ids), "a token is past the vocabulary"
        )
        return [each - stored.offset for each in ids]

    @_using_models()
    def quasi_rejection(
        self, n: int, beta: float, seed: int = 0, log_energy: LogEnergy | None = None
    ) -> Filtered:
        """Keep x ~ π with probability min(1, p(x) / (β π(x))). A higher β is closer and slower."""
        sampler = (target := self.target(log_energy)).at(beta)
        texts = [x for each in self.draw(sampler, n, seed) for x in self.stored.codec.decode(each)]
        threshold = sampler.threshold
        return Filtered(texts, threshold.acceptance, threshold.total_variation, target.is_trusted)

    @_using_models()
    def smc(
        self, n: int, particles: int, seed: int = 0, log_energy: LogEnergy | None = None
    ) -> Resampled:
        """Each sample is from an SMC run of its own. More particles are closer to p, and slower."""
        require(n >= 0, f"the number of samples must be at least 0, not {n}")
        target, generator = self.target(log_energy), stream(seed, "sampling", self._device)
        batch, log_z = Smc(target.energy, target.policy, particles).sample(n, generator)
        texts = self.stored.codec.decode(batch)
        if not n:
            return Resampled(texts, math.nan, math.nan, batch)
        shares = log_z.softmax(0) * len(log_z)
        error = float(shares.std()) / math.sqrt(len(log_z)) if len(log_z) > 1 else math.nan
        return Resampled(texts, float(log_z.logsumexp(0)) - math.log(len(log_z)), error, batch)

    def file_sequences(self) -> list[str] | None:
        """All that the data file had, where it was small enough to store."""
        return stored.restore_texts(self._stored("lm" if self.is_language_model else "sequences"))

    @_using_models()
    def translate(
        self, sentences: Sequence[str], model: ModelName = "policy", seed: int | None = None
    ) -> list[str]:
        """Greedy, or sampled if there is a seed. A blank sentence stays blank."""
        require(model in ("policy", "prior"), f"the model must be policy or prior, not {model!r}")
        bundle = self._stored("translator")
        translator = TextModel(
            Translator.restore(bundle, model, self._device), Subwords.restore(bundle)
        )
        sources = [" ".join(composed(each).split()) for each in sentences]
        generator = None if seed is None else stream(seed, "sampling", self._device)
        outputs = iter(translator.translate([each for each in sources if each], generator))
        return [next(outputs) if each else "" for each in sources]

    def _stored(self, kind: str) -> Bundle:
        if self._bundle is None:
            raise UserError(f"this run has no model: it {self.record.status}, {self.record.reason}")
        uses = {
            "sequences": "sample and score",
            "lm": "sample and score",
            "translator": "translate",
            "mdp": "its result.json",
        }
        found = self._bundle.info.get("kind", "")
        other = uses.get(found, "its own task's code")
        require(found == kind, f"this run's model is not for {uses[kind]}: use {other}")
        return self._bundle

    def _admit(self, name: str) -> bool:
        """Import the code that is needed now, once, if the rule allows it."""
        if self._trust is None or name in self._admitted:
            return False
        self._trust.admit(name)
        self._admitted.add(name)
        return True


def train(
    task: Task, out: str | Path | None = None, *, device: str = "auto", **settings: Any
) -> Run:
    """One run without Ray. Takes the flags of `gamrl train` by name, such as size and lr."""
    record, model = run_alone(task, out, device=device, **settings)
    energy = task.log_energy if isinstance(task, EnergyTask) else None
    return Run(record, model, device, None, getattr(task, "model_cache", None), energy)
