"""The study of Parshakova et al. (2019): binary strings that contain a motif."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Literal

import torch

from gamrl_ray.algorithms.distill_published import DistillAsPublished
from gamrl_ray.algorithms.dpg_off import DpgOff
from gamrl_ray.energy.fitting import Estimator
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.target import Target
from gamrl_ray.errors import require
from gamrl_ray.evaluation import stored
from gamrl_ray.evaluation.assessment import Assessment
from gamrl_ray.evaluation.description import described, new_bundle
from gamrl_ray.evaluation.metrics import Evaluation, assess_shared, frequency
from gamrl_ray.evaluation.misses import Goals
from gamrl_ray.inference.enumeration import listing
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import KEEP_ALL, Reference
from gamrl_ray.models.likelihood import fit_as_published, fit_regularised, fit_to_convergence
from gamrl_ray.models.model import Model
from gamrl_ray.models.network import MAX_HIDDEN, Architecture, Network
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.sampler import cross_entropy
from gamrl_ray.options import option
from gamrl_ray.results.layout import Layout
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.sequences.vocabulary import Vocabulary
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.matching.gam_recipe import GamRecipe, best_prior_for_gam
from gamrl_ray.tasks.matching.layout import TARGET_CE, VALIDATION_CE
from gamrl_ray.tasks.matching.task import MatchingTask, check_tokens
from gamrl_ray.tasks.motif import presets
from gamrl_ray.tasks.motif.layout import motif_layout
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule

BITS = Vocabulary("01")
MAX_LENGTH = 1000


@dataclass(frozen=True)
class MotifTask(MatchingTask):
    """Binary strings of one length that contain a motif, where the truth is known exactly."""

    name = "motif"
    size_name = "train_size"

    preset: presets.PresetName = option("compact", "the network and its schedules")
    motif: tuple[str, ...] = option(("10001011111000",), "a sweep averages over several")
    length: int = option(30, "the length of the true strings", least=1)
    energy: Literal["gam", "exact"] = option("gam", "a GAM fitted to D, or the true process")
    feature: tuple[str, ...] = option(
        presets.PUBLISHED_FEATURES, "any of " + ", ".join(presets.feature_specs("0"))
    )
    p_zero: float = option(0.5, "the chance of a 0 in the true process's coin")
    motif_share: float = option(1.0, "the share of true strings that have the motif")
    estimator: Estimator = option("snis", "how the fit of λ estimates the GAM's moments")
    hidden: int | None = option(
        None,
        "units in the network; by default the preset's",
        least=1,
        most=MAX_HIDDEN,
        tunes="prior",
    )
    prior_schedule: Literal["auto", "published"] = option(
        "auto", "auto trains compact's r by a quicker schedule from 5,000 strings on"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.motif, "--motif needs at least one motif")
        require(self.length <= MAX_LENGTH, f"--length {self.length} is past the limit {MAX_LENGTH}")
        for motif in self.motif:
            require(motif and set(motif) <= {"0", "1"}, f"--motif {motif!r} is not binary")
            require(
                len(motif) <= self.length,
                f"--motif {motif} has {len(motif)} bits, longer than --length {self.length}",
            )
        known = presets.feature_specs("0")
        for name in self.feature:
            require(name in known, f"unknown --feature {name!r}: motif has {', '.join(known)}")
        require(0 < self.p_zero < 1, f"--p-zero must be between 0 and 1, not {self.p_zero}")
        require(
            0 < self.motif_share <= 1, f"--motif-share must be in (0, 1], not {self.motif_share}"
        )

    @property
    def _preset(self) -> presets.Preset:
        return presets.PRESETS[self.preset]

    @property
    def _cap(self) -> int:
        return math.ceil(4 / 3 * self.length)

    @property
    def _architecture(self) -> Architecture:
        usual = self._preset.architecture
        return replace(usual, hidden=self.hidden or usual.hidden)

    @property
    def _converges_from(self) -> float:
        is_free = self.prior_schedule == "auto" and self.energy == "gam"
        return self._preset.converges_from if is_free else math.inf

    def settings(self, derived: bool = True) -> Json:
        return super().settings(derived) | {"hidden": self._architecture.hidden}

    def variants(self) -> tuple[str, ...]:
        return self.motif

    def identity(self) -> Json:
        schedule = "published" if self._converges_from == math.inf else "auto"
        return super().identity() | {"motif": sorted(self.motif), "prior_schedule": schedule}

    def default_sizes(self) -> tuple[int, ...]:
        return (500,) if self.energy == "exact" else self._preset.sizes

    def default_schedule(self) -> Schedule:
        return self._preset.exact_schedule if self.energy == "exact" else self._preset.schedule

    def twisted_schedule(self) -> Schedule:
        return self._preset.twisted_schedule

    def algorithms(self) -> Mapping[str, Algorithm]:
        if self.is_twisted():
            return self.with_lr_up_to(6e-3)
        if self.preset != "paper":
            return self.ALGORITHMS
        return {name: replace(each, lr=1.3e-3) for name, each in self.ALGORITHMS.items()} | {
            "distill": DistillAsPublished(lr=1e-3, kept_samples=10_000),
            "dpg_off": DpgOff(lr=1.3e-3, swap_test="validation"),
        }

    def traits(self) -> Traits:
        is_gam = self.energy == "gam"
        return Traits(bounded=True, positive=is_gam, fitted_to_data=is_gam)

    def masks_every_zero(self) -> bool:
        return True

    def check(self, size: int, algorithm: Algorithm) -> None:
        super().check(size, algorithm)
        check_tokens(size, self.length)

    def layout(self) -> Layout:
        objective = VALIDATION_CE
        models = {"prior": "r", "converged": "r trained to convergence", "ebm": "GAM"}
        if self.energy == "exact":
            models = {"prior": "white noise"}
        elif self.preset == "scarce":
            models = {"prior": "r trained alone", "gam_prior": "the GAM's prior", "ebm": "GAM"}
            # A few dozen validation strings would rank policies by chance.
            objective = TARGET_CE
        options = self.energy, self.length, self.p_zero, self.motif_share
        beside_published = options == ("gam", 30, 0.5, 1)
        return motif_layout(objective, models, beside_published, self._converges_from)

    def _process(self, replicate: Replicate) -> MotifProcess:
        return MotifProcess(replicate.variant, self.length, self.p_zero, self.motif_share)

    def _recipe(self, replicate: Replicate) -> GamRecipe:
        specs, preset = presets.feature_specs(replicate.variant), self._preset
        chosen = {name: specs[name] for name in self.feature}
        return GamRecipe(
            BITS, chosen, {}, (), self.estimator, preset.target_ess, preset.max_draws, self._cap
        )

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        process, seed, bundle = self._process(replicate), replicate.seed, new_bundle(BITS)
        sizes = {
            "data": replicate.size,
            "validation": presets.validation_size(replicate.size, self.preset),
            "test": self._preset.test_size,
        }
        splits = {
            name: process.sample(n, stream(seed, name)).to(device) for name, n in sizes.items()
        }
        stored.store_batches(bundle, **splits)
        network = self.network_class()(len(BITS), self._cap, self._architecture, seed).to(device)
        generator = stream(seed, "energy", device)
        if self.energy == "exact":
            models = {"prior": network.make_white_noise(self.length, self.length)}
            network.store(bundle, "prior")
            described(bundle)["energy"] = {"kind": "process", "process": asdict(process)}
            exact = Pool.draw(process.log_prob, process, self._preset.test_size, generator)
            Reference(exact, process, KEEP_ALL).store(bundle)
        else:
            models = self._fit_gam(bundle, network, splits["data"], splits["validation"], replicate)
        evaluation, test = self.evaluation(bundle, replicate, device), splits["test"]
        metrics, pool = described(bundle)["metrics"], evaluation.reference.pool
        metrics |= assess_shared(evaluation, generator)
        for name, model in models.items():
            metrics[f"ce_{name}"] = cross_entropy(model.log_prob(test), test)
            metrics[f"freq_{name}"] = self._frequency(model, replicate, generator)
        metrics["entropy"] = process.entropy() / (self.length + 1)
        metrics["freq_truth"] = self.motif_share
        metrics["freq_ebm"] = float(pool.expect(process.has_motif(pool.batch)))
        return bundle

    def _fit_gam(
        self, bundle: Bundle, network: Network, data: Batch, validation: Batch, replicate: Replicate
    ) -> dict[str, Network]:
        """Store the GAM, and return the networks that it is compared with."""
        preset, seed, recipe = self._preset, replicate.seed, self._recipe(replicate)
        fitter, start = recipe.fitter(data), network.start_from_lengths(data.lengths)
        if self.preset == "scarce":
            fitter, start = replace(fitter, ridge_data=validation), start.scale_output(0.1)
            updates, prior = best_prior_for_gam(start, data, validation, fitter, seed)
            described(bundle)["metrics"]["gam_prior_updates"] = updates
            shape = start.symbols, start.max_length, start.architecture.hidden
            models = {
                "prior": fit_regularised(type(start), *shape, data, validation, seed),
                "gam_prior": prior,
            }
        elif replicate.size >= self._converges_from:
            prior = fit_to_convergence(start, data, validation, seed, preset.converged_updates)
            models = {"prior": prior, "converged": prior}
        else:
            prior = fit_as_published(start, data, validation, seed, max_epochs=preset.prior_epochs)
            models = {"prior": prior}
            if replicate.phase == "eval" and preset.converged_updates:
                models["converged"] = fit_to_convergence(
                    prior, data, validation, seed, preset.converged_updates
                )
        generator = stream(seed, "weights", network.device)
        recipe.store(bundle, fitter.fit(prior, generator), generator)
        return models

    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        process = self._process(replicate)
        watched = {"freq_policy": process.has_motif}
        if self.energy == "gam":
            evaluation = self._recipe(replicate).evaluation(prepared, device)
            if self.preset == "scarce":  # whose ridges miss D's moments on purpose
                evaluation = replace(evaluation, goals=Goals())
            return replace(evaluation, problem=replace(evaluation.problem, watched=watched))
        noise = restore_network(prepared, "prior", device)
        validation = stored.restore_batch(prepared, "validation", device)
        log_probs = process.log_prob(validation)
        bound = process.log_prob_bound() + self.length * math.log(2)
        path = process.softened if self.motif_share == 1 else None
        target = Target(noise, process.tilt(), process.log_prob, bound, path)
        validation_sample = Pool(validation, log_probs, log_probs, len(validation))
        problem = Problem(target, noise, validation_sample, validation, watched=watched)
        test = stored.restore_batch(prepared, "test", device)
        reference, support = (
            stored.restore_reference(prepared, device),
            listing(2, self.length, self.length),
        )
        return Evaluation(problem, [reference], test=test, support=support, exact_sampler=process)

    def extra_metrics(
        self, policy: Model, found: Assessment, replicate: Replicate, generator: torch.Generator
    ) -> Point:
        return {"freq_policy": self._frequency(policy, replicate, generator)}

    def _frequency(self, model: Model, replicate: Replicate, generator: torch.Generator) -> float:
        has_motif = self._process(replicate).has_motif
        return frequency(model, has_motif, self._preset.frequency_samples, generator)
