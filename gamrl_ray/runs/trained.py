"""Using a trained run: sampling, scoring and translating."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from gamrl_ray.errors import UserError, require
from gamrl_ray.evaluation import stored
from gamrl_ray.evaluation.metrics import TRUSTED_ESS
from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.inference.quasi_rejection import QuasiRejection
from gamrl_ray.inference.smc import Smc
from gamrl_ray.models.devices import choose_device
from gamrl_ray.models.policy import Policy
from gamrl_ray.models.translator import Translator
from gamrl_ray.results.records import Record
from gamrl_ray.runs.executing import run_alone
from gamrl_ray.runs.stored_models import Pretrained, Sequences
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.text import composed
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Task
from gamrl_ray.tasks.bleu.subwords import Subwords
from gamrl_ray.tasks.bleu.translation import TextModel
from gamrl_ray.user_code.trust import Trust

Model = Literal["policy", "prior"]


@dataclass(frozen=True)
class Filtered:
    """Samples from quasi-rejection, with estimates of its cost and of what it leaves."""

    sequences: list[str]
    acceptance: float
    total_variation: float
    # False where the estimates rest on too small an effective sample.
    trusted: bool
    batch: Batch = field(default=Batch.of([]), repr=False, compare=False)


@dataclass(frozen=True)
class Resampled:
    """Samples from SMC, with the log of its mean estimate of Z, and the standard error of that."""

    sequences: list[str]
    log_z: float
    log_z_error: float
    batch: Batch = field(default=Batch.of([]), repr=False, compare=False)


class Run:
    """A finished run, from `train` or `load_run`."""

    def __init__(
        self,
        record: Record,
        bundle: Bundle | None,
        device: str = "auto",
        trust: Trust | None = None,
        model_cache: str | Path | None = None,
    ) -> None:
        """`trust` is for a run from a file, whose code may not be the user's."""
        self._trust, self._admitted = trust, set[str]()
        self.record, self._bundle, self._device = record, bundle, choose_device(device)
        self._model_cache = Path(model_cache) if model_cache else None
        self._prompt: str | None = None

    @property
    def metrics(self) -> dict[str, float | None]:
        return self.record.metrics

    @property
    def is_language_model(self) -> bool:
        return self._bundle is not None and self._bundle.info.get("kind") == "lm"

    def given(self, prompt: str) -> "Run":
        """A language model's run under another prompt than the first that it was trained on."""
        require(self.is_language_model, "only a run of the lm task takes a prompt")
        other = copy.copy(self)
        vars(other).pop("stored", None)
        other._prompt = prompt
        return other

    @cached_property
    def stored(self) -> Sequences | Pretrained:
        if not self.is_language_model:
            return Sequences(self._stored("sequences"), self._device, self._admit)
        is_trusted = self._trust.vouches_for if self._trust else lambda name: True
        own = self._stored("lm"), self._device, self._admit
        return Pretrained(*own, is_trusted, self._prompt, self._model_cache)

    def sample(
        self, n: int, model: Model = "policy", seed: int = 0, particles: int | None = None
    ) -> list[str]:
        if particles is not None:
            require(model == "policy", "--particles works on the policy, not on --model prior")
            return self.smc(n, particles, seed).sequences
        return [text for chunk in self.sample_chunks(n, model, seed) for text in chunk]

    def sample_chunks(self, n: int, model: Model = "policy", seed: int = 0) -> Iterator[list[str]]:
        """The same samples as `sample`, a bounded number at a time."""
        return (self.stored.codec.decode(batch) for batch in self.sample_batches(n, model, seed))

    def sample_batches(self, n: int, model: Model = "policy", seed: int = 0) -> Iterator[Batch]:
        require(n >= 0, f"the number of samples must be at least 0, not {n}")
        network, generator = self._network(model), stream(seed, "sampling", self._device)
        for start in range(0, n, self.stored.chunk):
            yield network.sample(min(self.stored.chunk, n - start), generator)

    def details(
        self, batch: Batch, model: Model = "policy", log_energy: LogEnergy | None = None
    ) -> list[Json]:
        """Each sample's `text`, `tokens`, `log_prob` and, if the run can tell, `log_energy`."""
        stored, network = self.stored, self._network(model)
        ids = [
            [token + stored.offset for token in row]
            + [stored.ends[0]] * (len(row) < network.max_length)
            for row in batch.rows()
        ]
        columns = {"text": stored.codec.decode(batch), "tokens": ids}
        scores = {"log_prob": network.log_prob(batch)}
        if stored.has_energy or log_energy:
            scores["log_energy"] = stored.energy(log_energy)(batch)
        columns |= {
            k: [x if math.isfinite(x) else None for x in v.tolist()] for k, v in scores.items()
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def score(
        self, sequences: Sequence[str | Sequence[int]], model: Model = "policy"
    ) -> list[float]:
        """Log-probabilities in nats of texts, or of `tokens`; -inf past the model's length cap."""
        network, scores = self._network(model), list[float]()
        for start in range(0, len(sequences), self.stored.chunk):
            rows = []
            for number, each in enumerate(sequences[start : start + self.stored.chunk], start + 1):
                try:
                    rows.append(self._tokens(each, network.symbols)[: network.max_length + 1])
                except UserError as error:
                    raise UserError(f"sequence {number}: {error}") from None
            scores += network.log_prob(Batch.of(rows).to(self._device)).tolist()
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

    def quasi_rejection(
        self, n: int, beta: float, seed: int = 0, log_energy: LogEnergy | None = None
    ) -> Filtered:
        """Keep x ~ π with probability min(1, p(x) / (β π(x))). A higher β is closer and slower."""
        policy, energy = self._with_energy(n, log_energy)
        generator = stream(seed, "sampling", self._device)
        reference = self.stored.reference(generator)
        cover = reference.joined(policy, Pool.draw(energy, policy, self.stored.enough, generator))
        sampler = QuasiRejection.calibrate(energy, policy, beta, *cover)
        batch, trusted = sampler.sample(n, generator), min(reference.pool.ess, cover[0].ess)
        estimates = sampler.acceptance, sampler.total_variation, trusted >= TRUSTED_ESS
        return Filtered(self.stored.codec.decode(batch), *estimates, batch)

    def smc(
        self, n: int, particles: int, seed: int = 0, log_energy: LogEnergy | None = None
    ) -> Resampled:
        """Each sample is from an SMC run of its own. More particles are closer to p, and slower."""
        policy, energy = self._with_energy(n, log_energy)
        generator = stream(seed, "sampling", self._device)
        batch, log_z = Smc(energy, policy, particles).sample(n, generator)
        texts = self.stored.codec.decode(batch)
        if not n:
            return Resampled(texts, math.nan, math.nan, batch)
        shares = log_z.softmax(0) * len(log_z)
        error = float(shares.std()) / math.sqrt(len(log_z)) if len(log_z) > 1 else math.nan
        return Resampled(texts, float(log_z.logsumexp(0)) - math.log(len(log_z)), error, batch)

    def _with_energy(self, n: int, function: LogEnergy | None) -> tuple[Policy, LogEnergy]:
        require(n >= 0, f"the number of samples must be at least 0, not {n}")
        return self._network("policy"), self.stored.energy(function)

    def file_sequences(self) -> list[str] | None:
        """All that the data file had, where it was small enough to store."""
        return stored.restore_texts(self._stored("lm" if self.is_language_model else "sequences"))

    def translate(
        self, sentences: Sequence[str], model: Model = "policy", seed: int | None = None
    ) -> list[str]:
        """Greedy, or sampled if there is a seed. A blank sentence stays blank."""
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

    def _network(self, model: Model) -> Policy:
        require(model in ("policy", "prior"), f"the model must be policy or prior, not {model!r}")
        return self.stored.network(model)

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
    cache = getattr(task, "model_cache", None)
    return Run(*run_alone(task, out, device=device, **settings), device, model_cache=cache)
