"""Using a trained run: sampling, scoring and translating."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gamrl_ray.errors import UserError, require
from gamrl_ray.evaluation import stored
from gamrl_ray.evaluation.description import Description, stored_vocabulary
from gamrl_ray.evaluation.metrics import SAMPLES, TRUSTED_ESS
from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.inference.quasi_rejection import QuasiRejection
from gamrl_ray.inference.smc import Smc
from gamrl_ray.models.devices import choose_device
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import register_network, stored_kind
from gamrl_ray.models.policy import Policy
from gamrl_ray.models.translator import Translator
from gamrl_ray.models.twisted import restore_policy
from gamrl_ray.results.folder import SweepFolder
from gamrl_ray.results.records import Record
from gamrl_ray.runs.executing import MODEL, RESULT, run_alone
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.text import composed
from gamrl_ray.storage import Bundle, validated
from gamrl_ray.tasks.base import Task
from gamrl_ray.tasks.bleu.subwords import Subwords
from gamrl_ray.tasks.bleu.translation import TextModel
from gamrl_ray.user_code.trust import Trust

Model = Literal["policy", "prior"]
CHUNK = 20_000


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


class Run:
    """A finished run, from `train` or `load_run`."""

    def __init__(
        self,
        record: Record,
        bundle: Bundle | None,
        device: str = "auto",
        trust: Trust | None = None,
    ) -> None:
        """`trust` is for a run from a file, whose code may not be the user's."""
        self._trust, self._admitted = trust, set[str]()
        self.record, self._bundle, self._device = record, bundle, choose_device(device)

    @property
    def metrics(self) -> dict[str, float | None]:
        return self.record.metrics

    def sample(
        self, n: int, model: Model = "policy", seed: int = 0, particles: int | None = None
    ) -> list[str]:
        if particles is not None:
            require(model == "policy", "--particles works on the policy, not on --model prior")
            return self.smc(n, particles, seed).sequences
        return [text for chunk in self.sample_chunks(n, model, seed) for text in chunk]

    def sample_chunks(self, n: int, model: Model = "policy", seed: int = 0) -> Iterator[list[str]]:
        """The same samples as `sample`, a bounded number at a time."""
        require(n >= 0, f"the number of samples must be at least 0, not {n}")
        network, generator = self._network(model), stream(seed, "sampling", self._device)
        vocabulary = stored_vocabulary(self._stored("sequences"))
        for start in range(0, n, CHUNK):
            yield vocabulary.decode(network.sample(min(CHUNK, n - start), generator))

    def score(self, sequences: Sequence[str], model: Model = "policy") -> list[float]:
        """Log-probabilities in nats; -inf past the model's length cap."""
        network, vocabulary = self._network(model), stored_vocabulary(self._stored("sequences"))
        scores: list[float] = []
        for start in range(0, len(sequences), CHUNK):
            rows = []
            for number, text in enumerate(sequences[start : start + CHUNK], start + 1):
                try:
                    rows.append(vocabulary.tokens_of(composed(text))[: network.max_length + 1])
                except UserError as error:
                    raise UserError(f"sequence {number}: {error}") from None
            scores += network.log_prob(Batch.of(rows).to(self._device)).tolist()
        return scores

    def quasi_rejection(
        self, n: int, beta: float, seed: int = 0, log_energy: LogEnergy | None = None
    ) -> Filtered:
        """Keep x ~ π with probability min(1, p(x) / (β π(x))). A higher β is closer and slower."""
        bundle, policy, energy = self._with_energy(n, log_energy)
        generator = stream(seed, "sampling", self._device)
        reference = stored.restore_reference(bundle, self._device)
        cover = reference.joined(policy, Pool.draw(energy, policy, SAMPLES, generator))
        sampler = QuasiRejection.calibrate(energy, policy, beta, *cover)
        texts = stored_vocabulary(bundle).decode(sampler.sample(n, generator))
        trusted = min(reference.pool.ess, cover[0].ess) >= TRUSTED_ESS
        return Filtered(texts, sampler.acceptance, sampler.total_variation, trusted)

    def smc(
        self, n: int, particles: int, seed: int = 0, log_energy: LogEnergy | None = None
    ) -> Resampled:
        """Each sample is from an SMC run of its own. More particles are closer to p, and slower."""
        bundle, policy, energy = self._with_energy(n, log_energy)
        batch, log_z = Smc(energy, policy, particles).sample(
            n, stream(seed, "sampling", self._device)
        )
        texts = stored_vocabulary(bundle).decode(batch)
        if not n:
            return Resampled(texts, math.nan, math.nan)
        shares = log_z.softmax(0) * len(log_z)
        error = float(shares.std()) / math.sqrt(len(log_z)) if len(log_z) > 1 else math.nan
        return Resampled(texts, float(log_z.logsumexp(0)) - math.log(len(log_z)), error)

    def _with_energy(self, n: int, function: LogEnergy | None) -> tuple[Bundle, Policy, LogEnergy]:
        require(n >= 0, f"the number of samples must be at least 0, not {n}")
        bundle, policy = self._stored("sequences"), self._network("policy")
        self._admit([], stored.named_code(bundle))
        return bundle, policy, stored.restore_energy(bundle, self._device, function)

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
            "translator": "translate",
            "mdp": "its result.json",
        }
        found = self._bundle.info.get("kind", "")
        other = uses.get(found, "its own task's code")
        require(found == kind, f"this run's model is not for {uses[kind]}: use {other}")
        return self._bundle

    def _network(self, model: Model) -> Policy:
        require(model in ("policy", "prior"), f"the model must be policy or prior, not {model!r}")
        bundle = self._stored("sequences")
        require(model in bundle.info, "this run's prior is an object of yours, which is not stored")
        self._admit([stored_kind(bundle, x) for x in (model, f"{model}_prior") if x in bundle.info])
        return restore_policy(bundle, model, self._device)

    def _admit(self, networks: list[str], features: Sequence[str] = ()) -> None:
        """Import the code that is needed now, once, if the rule allows it."""
        for name in [*(kind for kind in networks if ":" in kind), *features]:
            if self._trust is not None and name not in self._admitted:
                self._trust.admit(name)
                self._admitted.add(name)
                if name in networks:
                    register_network(name)


def train(
    task: Task, out: str | Path | None = None, *, device: str = "auto", **settings: Any
) -> Run:
    """One run without Ray. Takes the flags of `gamrl train` by name, such as size and lr."""
    return Run(*run_alone(task, out, device=device, **settings), device)


def load_run(
    path: str | Path,
    size: int | None = None,
    algorithm: str | None = None,
    variant: str | None = None,
    device: str = "auto",
    trust: Collection[str] = (),
    network: type[Network] | None = None,
) -> Run:
    """A run that `train` wrote, or a sweep's winner on its first evaluation seed.

    A sweep's default is its largest size, and there the algorithm that the search scored best.
    `trust` names modules whose code the run may call, though they are not plainly your own.
    `network` is the run's class, if only a script or a notebook defines it.
    """
    folder = SweepFolder(path)
    path = folder.path
    if folder.plan_path.exists():
        record = _winning_run(folder, size, algorithm, variant)
        model = folder.model_path(record.run_id)
    else:
        require(Path(path, RESULT).is_file(), f"{path} holds neither a run nor a sweep")
        record, model = Record.read(Path(path, RESULT)), Path(path, MODEL)
        setting = record.setting
        asked = [(size, setting.size), (algorithm, setting.algorithm), (variant, setting.variant)]
        for wanted, found in asked:
            require(wanted in (None, found), f"{path} holds one run, with {found} and not {wanted}")
    if record.status != "ok":
        return Run(record, None, device)
    require(model.is_file(), f"{model} is missing")
    if network is not None:
        register_network(network)
    bundle = Bundle.read(model)
    if bundle.info.get("kind") == "sequences":
        validated(Description, bundle.info, model)
    return Run(record, bundle, device, Trust(path, trust))


def _winning_run(
    folder: SweepFolder, size: int | None, algorithm: str | None, variant: str | None
) -> Record:
    ranking = folder.ranking(lambda message: None)
    candidates = [
        (-cell.size, ranking.sign * winner.score, run.setting.seed, run)
        for cell in ranking.plan.budgets
        if size in (None, cell.size) and algorithm in (None, cell.algorithm)
        if (winner := ranking.winner(cell))
        for run in ranking.evaluation_runs(cell)
        if run.status == "ok" and variant in (None, run.setting.variant)
    ]
    cells = ", ".join(map(str, ranking.plan.budgets))
    require(candidates, f"{folder.path} has no such evaluated winner; its cells are {cells}")
    return min(candidates, key=lambda candidate: candidate[:3])[3]
