"""From a prepared prior and target to a policy and its figures, for every kind of model."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from gamrl_ray import progress
from gamrl_ray.evaluation.assessment import Assessment, assess_policy
from gamrl_ray.evaluation.exact import assess_exactly
from gamrl_ray.evaluation.examples import contexts_table, continuations_table, moments_table
from gamrl_ray.evaluation.metrics import SAMPLES, Evaluation, divergence
from gamrl_ray.evaluation.rewards import frontier
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.model import Model
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.results.records import Point, Replicate, example_table
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.vocabulary import Codec
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Outcome, Report
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.monitor import Monitor
from gamrl_ray.training.problem import Problem
from gamrl_ray.training.training import Training
from gamrl_ray.training.warnings import training_warnings

if TYPE_CHECKING:
    from gamrl_ray.tasks.matching.base import DistributionTask


def train_and_assess(
    task: "DistributionTask",
    prepared: Bundle,
    replicate: Replicate,
    algorithm: Algorithm,
    report: Report,
    device: torch.device,
) -> Outcome:
    evaluation, seed = task.evaluation(prepared, replicate, device), replicate.seed
    # The monitor's clock starts here, so that fitting a twist's automata counts as training.
    monitor = Monitor(evaluation.problem, report)
    start, start_warnings = task.first_policy(evaluation.problem, algorithm, seed)
    monitor.first = monitor.problem = problem = replace(evaluation.problem, start=start)
    schedule = task.schedule_for(problem, algorithm, replicate.size)
    if isinstance(start, Twisted) and start.has_cheap_steps:
        monitor.own_samples = schedule.own_samples
    training = Training(problem, schedule, algorithm.lr, seed, monitor)
    metrics, policy = prepared.info["metrics"] | algorithm.run(training), training.average

    generator = stream(seed, "evaluation", device)
    with progress.stage("evaluating"):
        found = assess_policy(evaluation, policy, generator)
        metrics |= found.metrics
        if replicate.phase == "eval" and policy.has_cheap_steps and not evaluation.has_call_budget:
            metrics |= assess_exactly(evaluation, policy, stream(seed, "exact", device))
        if monitor.retargeted:
            del metrics["kl"], metrics["kl_error"], metrics["tvd"]
            metrics["kl_own_target"] = _kl_afresh(training.problem, policy, generator)
        metrics |= task.extra_metrics(policy, found, replicate, generator)
        metrics |= task.cost_metrics(evaluation, policy, found, replicate)
    if isinstance(start, Twisted) and start.has_cheap_steps:
        metrics["automaton_states"] = start.table.automaton_states

    warnings = prepared.info["warnings"] + found.warnings
    warnings += training_warnings(training, metrics, bool(found.warnings), task.budget_flag)
    model = task.stored_model(prepared, policy, found)
    examples = _examples(evaluation, found, metrics, model, task.codec(prepared))
    return Outcome(metrics, model, examples, warnings + start_warnings)


def _kl_afresh(problem: Problem, policy: Model, generator: torch.Generator) -> float:
    """KL from a target that training has moved, on samples that did not steer it."""
    assert problem.validation_sample is not None
    draws, target = problem.validation_sample.draws, problem.target
    fresh = Reference.draw(
        target, target.prior, SAMPLES, draws, generator, draws, policy.max_length
    )
    return divergence(fresh, target, policy, generator)


def _examples(
    evaluation: Evaluation, found: Assessment, metrics: Point, model: Bundle, codec: Codec
) -> list[Json]:
    samples, features = found.contexts[0].own.batch[:5], list(evaluation.features)
    # A sample may repeat a row of the user's data, or a part of a prompt.
    is_shareable = "private" not in model.info and not samples.context
    rows = [[text] for text in codec.decode(samples)]
    tables = [example_table("Samples of π", ["sequence"], rows, is_shareable)]
    if features:
        energy = model.info["energy"]
        weights, specs = energy.get("weights", {}), energy.get("features", {})
        tables.append(moments_table(features, weights, metrics, specs))
    if evaluation.problem.target.reward:
        shown = (found.unseen or found).contexts
        target = replace(evaluation.problem.target, log_z_by_context=None)
        tables += [continuations_table(shown, codec), frontier(target, [x.cover for x in shown])]
    if len(found.contexts) > 1:
        tables.append(contexts_table(found.contexts, features))
        worst, kl = tables[-1]["rows"][0][:2]
        progress.tell(
            f"Figures are means over {len(found.contexts)} of training's {evaluation.population} "
            f"prompts. The worst is {worst[:80]!r}, with a KL of {kl:.3g}"
        )
    return tables
