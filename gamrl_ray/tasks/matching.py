"""What the tasks that match a distribution over sequences have in common."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch

from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.algorithms.base import Algorithm
from gamrl_ray.algorithms.problem import Problem, Schedule, Traits
from gamrl_ray.algorithms.training import Training
from gamrl_ray.energy.reference import Reference
from gamrl_ray.errors import require
from gamrl_ray.layout import Layout, Panel, Quantity, Ratio
from gamrl_ray.models.network import Network
from gamrl_ray.options import option
from gamrl_ray.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.vocabulary import Vocabulary
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.assessment import SAMPLES, Study, assess_policy, divergence
from gamrl_ray.tasks.base import Outcome, Report, Task, exhibit

VALIDATION_CE = Quantity("validation CE", "ce_validation")
TARGET_CE = Quantity("CE(p, π)", "ce_target")
KL = Quantity("KL(p‖π)", "kl")
LEAGUE_KL = [KL, Quantity("KL against its own target", "kl_own_target")]
SOURCES = {"data": "data", "prior": "r", "ebm": "energy", "policy": "π"}
MAX_TOKENS = 100_000_000
NOTICEABLE_KL = 0.02


@dataclass(frozen=True, kw_only=True)
class MatchingTask(Task):
    ALGORITHMS = ALGORITHMS

    max_updates: int | None = option(None, "cap on a policy's updates", least=1)
    batch_size: int | None = option(
        None, "sequences in each of a policy's updates", least=1, most=10**6
    )

    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def default_schedule(self) -> Schedule: ...

    @abstractmethod
    def study(self, prepared: Bundle, replicate: Replicate, device: torch.device) -> Study: ...

    def extra_metrics(
        self, policy: Network, replicate: Replicate, generator: torch.Generator
    ) -> Point:
        return {}

    def default_algorithms(self) -> tuple[str, ...]:
        return ("distill", "dpg_off") if self.traits().bounded else ("dpg_off",)

    def check(self, size: int, algorithm: Algorithm) -> None:
        algorithm.check(self.traits())

    def schedule(self) -> Schedule:
        schedule = self.default_schedule()
        batch_size = self.batch_size or schedule.batch_size
        return replace(
            schedule,
            max_updates=self.max_updates or schedule.max_updates,
            batch_size=batch_size,
            target_ess=max(1, schedule.target_ess * batch_size // schedule.batch_size),
        )

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Algorithm,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        study = self.study(prepared, replicate, device)
        training = Training(study.problem, self.schedule(), algorithm.lr, replicate.seed, report)
        algorithm.train(training)
        if algorithm.aims_at_target:
            training.return_to_best()
        policy, generator = training.average, stream(replicate.seed, "evaluation", device)
        assessed, warnings = assess_policy(study, policy, generator)
        metrics = prepared.info["metrics"] | training.state() | assessed
        if training.retargeted:
            del metrics["kl"], metrics["tvd"]
            metrics["kl_own_target"] = _kl_afresh(training.problem, policy, generator)
        metrics |= self.extra_metrics(policy, replicate, generator)
        warnings += _training_warnings(training, metrics, is_off=bool(warnings))
        model = prepared.without("data", "validation", "test", "steering")
        policy.store(model, "policy")
        texts = stored_vocabulary(model).decode(policy.sample(5, generator))
        exhibits = [exhibit("Samples of π", ["sequence"], [[text] for text in texts])]
        if study.features:
            exhibits.append(_moments_exhibit(list(study.features), prepared.info, metrics))
        return Outcome(metrics, model, exhibits, prepared.info["warnings"] + warnings)


def _kl_afresh(problem: Problem, policy: Network, generator: torch.Generator) -> float:
    """KL from a target that training has moved, on samples that did not steer it."""
    assert problem.yardstick is not None
    draws, energy = problem.yardstick.draws, problem.energy
    fresh = Reference.draw(
        energy, problem.prior, SAMPLES, draws, generator, draws, policy.max_length
    )
    return divergence(fresh, energy, policy, generator)


def _training_warnings(training: Training, metrics: Point, is_off: bool) -> list[str]:
    if not training.updates:
        return ["no sample had any weight, so the policy was never updated"]
    if training.annealing:
        return ["training ended on an easier energy: raise --max-updates"]
    warnings, schedule = [], training.schedule
    # A rate that falls linearly always runs to the cap, which is only news if the policy is off.
    if training.reached_cap and (is_off or not schedule.linear_decay):
        warnings.append(
            f"the cap of {schedule.max_updates} updates ended the run: raise --max-updates"
        )
    advice = "try a lower --lr or a higher --batch-size"
    if training.kept_step == 0:
        warnings.append(
            f"training only led further from p than the prior is, so π is its start: {advice}"
        )
    elif metrics.get("kl", 0) > metrics["kl_prior"] + NOTICEABLE_KL:
        warnings.append(f"by KL, the policy is further from p than the prior is: {advice}")
    return warnings


def check_tokens(size: int, length: int) -> None:
    require(
        size * length <= MAX_TOKENS,
        f"a size of {size:,} at length {length:,} is past the limit of {MAX_TOKENS:,} tokens",
    )


def layout(
    objective: Quantity,
    size_label: str,
    ratios: list[Ratio],
    panels: list[Panel],
    league: list[Quantity],
    notes: list[str],
    curves: tuple[Quantity, ...] = (),
) -> Layout:
    """A task's own tables, with the curves and costs that every such task has."""
    evaluations = Quantity("energy evaluations", "energy_evaluations")
    swaps, seconds = Quantity("swaps", "swaps"), Quantity("seconds", "train_seconds")
    return Layout(
        objective=objective,
        minimise=True,
        size_label=size_label,
        ratios=ratios,
        panels=panels,
        league=[*league, Quantity("distinct samples", "distinct"), evaluations, seconds],
        baseline="dpg_off",
        curves=[*curves, KL, Quantity("ESS", "ess"), swaps, evaluations],
        efficiency=(evaluations, KL),
        events=swaps,
        notes=notes,
    )


def new_bundle(vocabulary: Vocabulary) -> Bundle:
    stored = {"symbols": list(vocabulary.symbols), "unit": vocabulary.unit}
    return Bundle(
        {"kind": "sequences", "vocabulary": stored, "metrics": {}, "warnings": [], "unfitted": []}
    )


def stored_vocabulary(bundle: Bundle) -> Vocabulary:
    return Vocabulary(**bundle.info["vocabulary"])


def _moments_exhibit(features: list[str], info: Json, metrics: Point) -> Json:
    weights = info["energy"].get("weights", {})
    sources = [each for each in SOURCES if f"moment_{each}:{features[0]}" in metrics]
    return exhibit(
        "Weights and moments",
        ["feature", "λ", *(SOURCES[source] for source in sources)],
        [
            [name, weights.get(name), *(metrics[f"moment_{source}:{name}"] for source in sources)]
            for name in features
        ],
    )
