"""From data to a GAM, and from a stored GAM to the problem of sampling it."""

import math
from dataclasses import dataclass, replace

import torch

from gamrl_ray.energy.fitting import Estimator, Fit, GamFitter
from gamrl_ray.energy.gam import Gam
from gamrl_ray.energy.tilt import Term
from gamrl_ray.evaluation.description import described
from gamrl_ray.evaluation.metrics import Evaluation
from gamrl_ray.evaluation.misses import Goals
from gamrl_ray.evaluation.stored import (
    restore_batch,
    restore_reference,
)
from gamrl_ray.features.specs import measure_all, parse_feature
from gamrl_ray.inference.enumeration import listing
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import VALIDATION_SIZE, Reference
from gamrl_ray.models.likelihood import checkpoints
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.policy import Policy
from gamrl_ray.models.sampler import cross_entropy
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.vocabulary import Vocabulary
from gamrl_ray.storage import Bundle
from gamrl_ray.training.problem import Problem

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

    def fitter(self, data: Batch) -> GamFitter:
        features = {name: parse_feature(spec, self.vocabulary) for name, spec in self.specs.items()}
        observed = measure_all(list(features.values()), data).mean(0).tolist()
        return GamFitter(
            features,
            tuple(self.targets.get(name, x) for name, x in zip(features, observed, strict=True)),
            tuple(parse_feature(spec, self.vocabulary) for spec in self.required),
            self.estimator,
            self.target_ess,
            self.max_draws,
            max_length=self.max_length,
            asked=frozenset(self.targets),
        )

    def store(self, bundle: Bundle, fit: Fit, generator: torch.Generator) -> None:
        """Store the GAM, with a reference sample that is independent of the one that fitted λ."""
        gam = fit.gam
        assert isinstance(gam.prior, Policy)
        gam.prior.store(bundle, "prior")
        described(bundle)["energy"] = {
            "kind": "gam",
            "features": self.specs,
            "weights": dict(zip(self.specs, gam.weights, strict=True)),
            "required": list(self.required),
            "targets": self.targets,
            "unfitted": list(fit.warnings),
        }
        sizes = self.target_ess, self.max_draws
        reference = Reference.draw(gam, gam.prior, *sizes, generator, fit.draws, self.max_length)
        reference.store(bundle)
        reference.validation_sample(gam, self.max_length, generator).store(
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

        def pose(gam: Gam, start: Policy, validation_sample: Pool) -> Problem:
            log_bound = gam.log_bound(start.max_length)
            return Problem(
                gam, start, start, validation_sample, validation, log_bound, None, data, refit
            )

        def refit(network: Policy, generator: torch.Generator) -> Problem:
            ess = min(self.target_ess, VALIDATION_SIZE)
            fit = replace(fitter, target_ess=ess).fit(network, generator)
            sizes = ess, self.max_draws
            sample = Reference.draw(fit.gam, network, *sizes, generator, fit.draws, self.max_length)
            return pose(fit.gam, network, sample.pool.thinned_to(VALIDATION_SIZE, generator))

        # Features come from the task, so a cache file never names code to run.
        stored = described(bundle)["energy"]
        assert stored["kind"] == "gam"
        weights = tuple(stored["weights"][name] for name in fitter.features)
        gam = Gam(prior, tuple(fitter.features.values()), weights, fitter.required)
        problem = pose(gam, prior, Pool.restore(bundle, "validation_sample", device))
        required = dict(zip(self.required, gam.required, strict=True))
        terms = [Term(name, feature, None) for name, feature in required.items()]
        terms += [
            Term(*each)
            for each in zip(fitter.features, gam.features, weights, strict=True)
            if each[2]
        ]
        problem = replace(problem, tilt=terms)
        targets = dict(zip(fitter.features, fitter.targets, strict=True))
        goals = Goals(targets, fitter.asked, self.required, stored["unfitted"])
        support = listing(prior.symbols, prior.max_length)
        return Evaluation(
            problem, reference, fitter.features | required, data, test, goals, support
        )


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
        loss = cross_entropy(fit.gam(validation) - fit.log_z, validation)
        if loss < best_loss:
            best, best_loss, worse = (updates, prior), loss, 0
        elif (worse := worse + 1) == 3:
            break
    return best
