"""Judging a language model's policy, one prompt at a time since each has its own Z."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

import torch

from gamrl_ray.evaluation.diversity import distinct_ngrams, self_bleu
from gamrl_ray.evaluation.metrics import moments, observe
from gamrl_ray.features.text import word_pattern
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.pretrained.policy import LmPolicy
from gamrl_ray.models.pretrained.tokenizer import Tokenizer
from gamrl_ray.results.records import Point
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.tasks.lm.stored import Steered


@dataclass(frozen=True)
class Assessment:
    metrics: Point
    # The policy's samples, and a weighted sample of p in which each prompt has the same mass.
    own: Batch
    target: Pool
    # Behind the estimates, counting only the samples that do not come from the policy.
    trusted_ess: float


def evenly(pools: list[Pool]) -> Pool:
    return Pool.concat([replace(x, log_energy=x.log_energy - x.log_z) for x in pools])


def assess(
    steered: Steered, policy: LmPolicy, prompts: dict[str, str], n: int, generator: torch.Generator
) -> Assessment:
    """Means over the `prompts`, which go by the names of their reference samples."""
    figures, samples, covers, trusted = [], [], [], 0.0
    for name, text in prompts.items():
        prompt = steered.prompts([text])
        gam, given = steered.gam(prompt), policy.given(prompt)
        proposal, threshold = steered.twist(0).given(prompt), steered.bundle.info[name]["threshold"]
        reference = Reference(steered.pool(name, prompt), proposal, threshold)
        own = Pool.draw(gam, given, max(n // len(prompts), 16), generator)
        cover, log_policy = reference.joined(given, own)
        figures.append(
            {
                "kl": max(cover.kl(log_policy), 0.0),
                "kl_error": cover.kl_error(log_policy),
                "kl_prior": max(reference.pool.kl(gam.prior.log_prob(reference.pool.batch)), 0.0),
                "kl_from_prior": max(
                    float((own.log_proposal - gam.prior.log_prob(own.batch)).mean()), 0.0
                ),
                "tvd": cover.total_variation(log_policy),
                "log_z": cover.log_z,
                "log_z_error": cover.log_z_error,
                "ess": cover.ess,
            }
        )
        samples.append(own.batch)
        covers.append(cover)
        trusted += min(cover.ess, reference.pool.ess)
    metrics = {name: fmean(each[name] for each in figures) for name in figures[0]}
    for name in ("kl_error", "log_z_error"):
        metrics[name] = math.hypot(*(each[name] for each in figures)) / len(figures)
    metrics["ess"] *= len(figures)
    batch = Batch.concat(samples)
    metrics |= moments("policy", observe(steered.features, batch))
    return Assessment(metrics, batch, evenly(covers), trusted)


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
