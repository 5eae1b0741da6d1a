"""The classes of tokens that a language model's twist and its Markov model work with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gamrl_ray.energy.target import Term
from gamrl_ray.energy.twisting import CombinedAutomaton
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.classes import TokenClasses, by_similarity
from gamrl_ray.models.pretrained.language_model import probabilities
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.twists.heads import HeadScales
from gamrl_ray.sequences.batch import Context

FIRST_TOKENS, MOST_CLASSES, MOST_LABELS = 768, 3000, 200


@dataclass(frozen=True)
class Grouping:
    prior: LmPrior
    scales: HeadScales
    # For each class, the automaton's, where that is the same for all prompts and has few.
    labels: Tensor
    # The terms that have automata.
    covered: list[str]
    warnings: list[str]


@torch.no_grad()
def grouped(
    base: Causal,
    ends: list[int],
    prompts: Context,
    length: int,
    terms: Sequence[Term],
    generator: torch.Generator,
) -> Grouping:
    """A first few samples tell which tokens are common, and the scale of the features."""
    tokens = torch.arange(len(base.embeddings), device=generator.device)
    plain = LmPrior(base, TokenClasses.keeping_apart([tokens // 256], ends), prompts, length)
    probe = plain.sample(max(4, FIRST_TOKENS // length), generator)
    frequencies, seen = torch.zeros_like(tokens).float(), []
    for part in probe.chunks(max(1, 256 // length)):
        counted = plain.class_ids(part)[2].T
        logits, features = base.forced(part, counted.shape[1])
        frequencies += probabilities(logits[counted]).sum(0)
        seen.append(features[counted])
    own = [
        replace(
            x, feature=x.feature.at(prompts.prompt(0)), weight=None if x.weight is None else 1.0
        )
        for x in terms
    ]
    found = CombinedAutomaton.of(own, probe, len(tokens), length, bounded=False)
    similar = by_similarity(base.embeddings, frequencies, generator)
    labels = torch.tensor(found.automaton.classes, device=tokens.device)
    classes = TokenClasses.keeping_apart([similar, labels], ends)
    if (
        any(x.feature.given for x in terms)
        or len(classes) > MOST_CLASSES
        or labels.max() > MOST_LABELS
    ):
        labels, classes = 0 * labels, TokenClasses.keeping_apart([similar], ends)
    prior, features = LmPrior(base, classes, prompts, length), torch.cat(seen)
    scales = HeadScales.of(prior, features.mean(0), features.std(0) + 1e-6)
    by_class = torch.cat([labels.new_zeros(1), labels[classes.representatives[1:]] + 1])
    return Grouping(prior, scales, by_class, [term.name for term in found.covered], found.warnings)
