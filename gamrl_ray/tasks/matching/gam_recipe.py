"""From data to a GAM, and from a stored GAM to the problem of sampling it."""

import math
from dataclasses import dataclass, field, replace

import torch

from gamrl_ray.energy.fitting import Estimator, Fit, GamFitter
from gamrl_ray.energy.target import Target, gam_terms
from gamrl_ray.evaluation.description import described
from gamrl_ray.evaluation.metrics import Evaluation
from gamrl_ray.evaluation.misses import Goals
from gamrl_ray.evaluation.stored import (
    restore_batch,
    restore_reference,
)
from gamrl_ray.features.feature import Feature, measure_all
from gamrl_ray.features.specs import Resources, parse_feature
from gamrl_ray.inference.enumeration import listing
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import VALIDATION_SIZE, Reference
from gamrl_ray.models.likelihood import checkpoints
from gamrl_ray.models.model import Model
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.sampler import cross_entropy
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.vocabulary import Vocabulary
from gamrl_ray.storage import Bundle
from gamrl_ray.training.problem import Problem, Refit

# Enough to compare two checkpoints, or to refit λ between cycles.
ROUGH_ESS = 300


@dataclass(frozen=True)
class GamRecipe:
    vocabulary: Vocabulary
    # Feature specs by name, and the moments that the user sets in place of the data's.
    specs: dict[str, str]
    targets: dict[str, float]
    required: tuple[str, ...]
    estimator: Estimator
    target_ess: int
    max_draws: int
    max_length: int
    # The word lists and schemas that the specs name.
    files: dict[str, str] = field(default_factory=dict)

    def parse(self, spec: str) -> Feature:
        return parse_feature(spec, self.vocabulary, Resources(self.files))

    def fitter(self, data: Batch) -> GamFitter:
        terms = gam_terms(self.parse, self.specs, {}, self.required)
        observed = measure_all([x.feature for x in terms[: len(self.specs)]], data).mean(0).tolist()
        return GamFitter(
            terms,
            tuple(self.targets.get(name, x) for name, x in zip(self.specs, observed, strict=True)),
            self.estimator,
            self.target_ess,
            self.max_draws,
            max_length=self.max_length,
            asked=frozenset(self.targets),
        )

    def store(self, bundle: Bundle, fit: Fit, generator: torch.Generator) -> None:
        """Store the GAM, with a reference sample that is independent of the one that fitted λ."""
        target = fit.target
        assert isinstance(target.prior, Model)
        target.prior.store(bundle, "prior")
        described(bundle)["energy"] = {
            "kind": "gam",
            "features": self.specs,
            "weights": target.weights,
            "required": list(self.required),
            "targets": self.targets,
            "unfitted": list(fit.warnings),
        }
        bundle.info["energy"] |= {"files": self.files} if self.files else {}
        if isinstance(fit.proposal, Twisted):
            fit.proposal.store(bundle, "guide")
        sizes = self.target_ess, self.max_draws
        reference = Reference.draw(
            target, fit.proposal, *sizes, generator, fit.draws, self.max_length
        )
        reference.store(bundle)
        reference.validation_sample(target, self.max_length, generator).store(
            bundle, "validation_sample"
        )
        described(bundle)["warnings"] += fit.warnings.values()

    def evaluation(self, bundle: Bundle, device: torch.device) -> Evaluation:
        prior = restore_network(bundle, "prior", device)
        reference = restore_reference(bundle, device, prior)
        data, validation, test = (
            restore_batch(bundle, name, device) for name in ("data", "validation", "test")
        )
        fitter = self.fitter(data)

        def pose(target: Target, start: Model, validation_sample: Pool) -> Problem:
            return Problem(target, start, validation_sample, validation, Refit(data, refit))

        def refit(network: Model, generator: torch.Generator) -> Problem:
            ess = min(self.target_ess, VALIDATION_SIZE)
            fit = replace(fitter, target_ess=ess).fit(network, generator)
            sizes = ess, self.max_draws
            sample = Reference.draw(
                fit.target, fit.proposal, *sizes, generator, fit.draws, self.max_length
            )
            return pose(fit.target, network, sample.pool.thinned_to(VALIDATION_SIZE, generator))

        # Features come from the task, so a cache file never names code to run.
        stored = described(bundle)["energy"]
        assert stored["kind"] == "gam"
        weights = (stored["weights"][name] for name in self.specs)
        target = Target(prior, fitter.terms).with_weights(weights)
        problem = pose(target, prior, Pool.restore(bundle, "validation_sample", device))
        if "guide" in bundle.info:
            problem = replace(problem, cover=reference.proposal)
        targets = dict(zip(fitter.features, fitter.targets, strict=True))
        goals = Goals(targets, fitter.asked, self.required, stored["unfitted"])
        support = listing(prior.symbols, prior.max_length)
        return Evaluation(problem, [reference], target.features, data, test, goals, support)


def best_prior_for_gam(
    start: Network, data: Batch, validation: Batch, fitter: GamFitter, seed: int
) -> tuple[int, Network]:
    """The checkpoint at which the GAM's own validation CE is best, and its number of updates.

    A prior that has half learned a feature counts it twice once the GAM adds it.
    """
    rough = replace(fitter, target_ess=min(ROUGH_ESS, fitter.target_ess))
    generator = stream(seed, "checkpoints", start.device)
    best, best_loss, worse = (0, start), math.inf, 0
    for updates, prior in checkpoints(start, data, seed):
        fit = rough.fit(prior, generator)
        loss = cross_entropy(fit.target(validation) - fit.log_z, validation)
        if loss < best_loss:
            best, best_loss, worse = (updates, prior), loss, 0
        elif (worse := worse + 1) == 3:
            break
    return best
