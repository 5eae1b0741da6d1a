"""Judging a language model's policy, one prompt at a time since each has its own Z."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean, variance

import torch

from gamrl_ray.evaluation.diversity import distinct_ngrams, self_bleu
from gamrl_ray.evaluation.metrics import moments, observe
from gamrl_ray.evaluation.misses import CLEAR_SHARE, Observed
from gamrl_ray.features.specs import measure_all
from gamrl_ray.features.text import word_pattern
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.quasi_rejection import Pilot
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.pretrained.policy import LmPolicy
from gamrl_ray.models.pretrained.tokenizer import Tokenizer
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Json
from gamrl_ray.tasks.base import exhibit
from gamrl_ray.tasks.lm.stored import Steered


@dataclass(frozen=True)
class Assessment:
    metrics: Point
    # The policy's samples, and a weighted sample of p in which each prompt has the same mass.
    own: Batch
    target: Pool
    # Behind the estimates, counting only the samples that do not come from the policy.
    trusted_ess: float
    # Each prompt's figures, by its text.
    by_prompt: dict[str, Point]
    # Of the first prompt.
    pilot: Pilot


def evenly(pools: list[Pool]) -> Pool:
    return Pool.concat([replace(x, log_energy=x.log_energy - x.log_z) for x in pools])


def error_name(metric: str) -> str:
    figure, colon, spec = metric.partition(":")
    return f"{figure}_error{colon}{spec}"


def moments_with_errors(source: str, observed: dict[str, Observed]) -> Point:
    """A flag that no sample shows is not known to be 0, so its error is one sample's share."""
    errors = {
        f"moment_{source}_error:{name}": each.error or float(each.weights @ each.weights)
        for name, each in observed.items()
    }
    return moments(source, observed) | errors


def mean_over_prompts(figures: list[Point], population: int) -> Point:
    """With errors for a random choice of prompts, each of which has a sampling error too."""
    count, means = len(figures), {name: fmean(x[name] for x in figures) for name in figures[0]}
    for name in [name for name in means if error_name(name) in means]:
        within = fmean(each[error_name(name)] ** 2 for each in figures)
        between = variance(each[name] for each in figures) if count > 1 else within
        share = count / population
        means[error_name(name)] = math.sqrt(((1 - share) * between + share * within) / count)
    return means


def assess(
    steered: Steered,
    policy: LmPolicy,
    prompts: dict[str, str],
    population: int,
    n: int,
    generator: torch.Generator,
) -> Assessment:
    """`prompts` go by the names of their reference samples, and stand for `population` in all."""
    figures, samples, covers, trusted, pilots = {}, [], [], 0.0, []
    weighted = [steered.features[spec] for spec in steered.info["energy"]["weights"]]
    for name, text in prompts.items():
        prompt = steered.stored_prompt(name)
        gam, given = steered.gam(prompt), policy.given(prompt)
        proposal, threshold = steered.twist(0).given(prompt), steered.bundle.info[name]["threshold"]
        reference = Reference(steered.pool(name, prompt), proposal, threshold)
        own = Pool.draw(gam, given, max(n // len(prompts), 16), generator)
        cover, log_policy = reference.joined(given, own)
        from_prior = Observed.of(own.log_proposal - gam.prior.log_prob(own.batch))
        figures[text] = {
            "kl": max(cover.kl(log_policy), 0.0),
            "kl_error": cover.kl_error(log_policy),
            "kl_prior": max(reference.pool.kl(gam.prior.log_prob(reference.pool.batch)), 0.0),
            "kl_from_prior": max(from_prior.mean, 0.0),
            "kl_from_prior_error": from_prior.error,
            "tvd": cover.total_variation(log_policy),
            "log_z": cover.log_z,
            "log_z_error": cover.log_z_error,
            "ess": cover.ess,
        }
        figures[text] |= moments_with_errors("ebm", observe(steered.features, cover))
        figures[text] |= moments_with_errors("policy", observe(steered.features, own.batch))
        samples.append(own.batch)
        covers.append(cover)
        pilots.append(Pilot.of(cover, log_policy, measure_all(weighted, cover.batch)))
        trusted += min(cover.ess, reference.pool.ess)
    metrics = mean_over_prompts(list(figures.values()), population)
    metrics["ess"] *= len(figures)
    if population > 1:
        metrics |= {"prompts": population, "prompts_assessed": len(figures)}
        metrics["kl_worst"] = max(each["kl"] for each in figures.values())
    return Assessment(metrics, Batch.concat(samples), evenly(covers), trusted, figures, pilots[0])


def misses_over_prompts(targets: dict[str, float], metrics: Point) -> list[str]:
    """The targets are means over all of training's prompts, and the errors allow for that."""
    warnings = []
    for source, label in {"ebm": "the GAM", "policy": "the policy"}.items():
        for spec, target in targets.items():
            mean, error = (metrics[f"moment_{source}{x}:{spec}"] for x in ("", "_error"))
            if abs(mean - target) > 3 * error + CLEAR_SHARE * max(abs(target), 1):
                warnings.append(
                    f"{label} has a mean of {mean:.4g} for {spec}, off its target of {target:.4g}"
                    + ": KL is measured from that GAM, so it says nothing of this"
                    * (source == "ebm")
                )
    return warnings


def prompts_table(found: Assessment, specs: list[str]) -> Json:
    names = ["kl", "log_z", "ess", *(f"moment_policy:{spec}" for spec in specs)]
    worst_first = sorted(found.by_prompt.items(), key=lambda each: -each[1]["kl"])
    rows = [[text, *(figures[name] for name in names)] for text, figures in worst_first]
    columns = ["prompt", "KL(p‖π)", "log Z", "ESS", *specs]
    return exhibit("The assessed prompts, the worst first", columns, rows)


def diversity(texts: list[str]) -> Point:
    words = [text.split() for text in texts]
    metrics = {f"distinct_{n}": distinct_ngrams(words, n) for n in (1, 2, 3)}
    return metrics | {"distinct": len(set(texts)) / len(texts), "self_bleu": self_bleu(texts)}


def word_positions(steered: Steered, found: Assessment) -> Point:
    """Where each `word:` begins, in tokens from 1, and how often that is the last token."""
    metrics, even = {}, torch.ones(len(found.own), dtype=torch.float64)
    sources = {"policy": (found.own, even), "ebm": (found.target.batch, found.target.weights.cpu())}
    for spec in (each for each in steered.features if each.startswith("word:")):
        for source, (batch, weights) in sources.items():
            places = torch.tensor(_places(spec.removeprefix("word:"), batch, steered.tokenizer))
            if total := float(weights @ (places > 0).double()):
                is_last = (places == batch.lengths.cpu()) & (places > 0)
                metrics[f"position_{source}:{spec}"] = float(weights @ places.double()) / total
                metrics[f"last_{source}:{spec}"] = float(weights @ is_last.double()) / total
    return metrics


def _places(word: str, batch: Batch, tokenizer: Tokenizer) -> list[int]:
    """0 where it is absent."""
    places, pattern = [], word_pattern(word)
    for row, text in zip(batch.rows(), tokenizer.decode(batch), strict=True):
        match = pattern.search(text)
        start = len(text[: match.start()].encode()) if match else 0
        ends = accumulate(len(tokenizer.piece_bytes[token]) for token in row)
        places.append(min(1 + sum(end <= start for end in ends), len(row)) if match else 0)
    return places
