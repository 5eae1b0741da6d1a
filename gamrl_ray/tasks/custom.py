"""Any log-energy that the user writes in Python."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from gamrl_ray.algorithms.dpg_off import DpgOff
from gamrl_ray.energy.checked import CheckedEnergy, CheckedPrior, DeviceName, Placement
from gamrl_ray.energy.target import Target
from gamrl_ray.errors import require
from gamrl_ray.evaluation.description import described, new_bundle
from gamrl_ray.evaluation.metrics import Evaluation, assess_shared
from gamrl_ray.evaluation.stored import restore_reference
from gamrl_ray.features.feature import Feature, measure_all
from gamrl_ray.features.specs import Resources, function_of, parse_feature, read_files
from gamrl_ray.inference.enumeration import listing
from gamrl_ray.inference.mode_search import HEAVY_SHARE, ModeSearch
from gamrl_ray.inference.pool import Pool, resample
from gamrl_ray.inference.reference import VALIDATION_SIZE, Reference
from gamrl_ray.models.likelihood import fit_to_convergence, fit_to_sampler
from gamrl_ray.models.model import Model
from gamrl_ray.models.network import Architecture, Network, check_dimensions
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.networks.lstm import Lstm
from gamrl_ray.models.sampler import EvenMixture, Sampler
from gamrl_ray.results.layout import Layout
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import derive_seed, stream
from gamrl_ray.sequences.batch import PAD, Batch
from gamrl_ray.sequences.vocabulary import MAX_LENGTH, Vocabulary
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Needs
from gamrl_ray.tasks.matching.layout import layout_without_data
from gamrl_ray.tasks.matching.task import MatchingTask
from gamrl_ray.training import loop
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.training.training import Training
from gamrl_ray.user_code.fingerprints import fingerprint, modules_of

REFERENCE_ESS, FEWEST_DRAWS, MOST_DRAWS = 5000, 48_000, 240_000
PILOT_ROUNDS, MAX_HIDDEN, MOST_SEARCHES = 30, 2048, 4


@dataclass(frozen=True)
class EnergyTask(MatchingTask):
    """Sample p(x) ∝ exp(log_energy(x))."""

    name = "energy"
    size_name = "hidden"
    vocabulary: Vocabulary
    log_energy: Callable[[Batch], Any]
    max_length: int
    min_length: int = 1
    # The first proposal, which must give each x with P(x) > 0 a chance. White noise if None.
    prior: Sampler | None = None
    # For distill: an upper bound on log P(x) - log prior(x), or without a prior on log P(x).
    log_bound: float | None = None
    # For a rare target: log-energies that go from easy at β = 0 towards the true one as β grows.
    path: Callable[[Batch, float], Any] | None = None
    # Specs of features whose moments are reported.
    feature: tuple[str, ...] = ()
    # Where your functions take their batches. With "cuda", a driver needs no GPU of its own.
    function_device: DeviceName = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(isinstance(self.vocabulary, Vocabulary), "vocabulary must be a Vocabulary")
        require(callable(self.log_energy), "log_energy must be a function of a batch")
        require(
            0 <= self.min_length <= self.max_length and 1 <= self.max_length <= MAX_LENGTH,
            f"max_length must be from 1 to {MAX_LENGTH:,}, and min_length from 0 to max_length",
        )
        check_dimensions(len(self.vocabulary), self.max_length)

    def _checked(self, function: Callable[..., Any]) -> CheckedEnergy:
        placement = Placement(self.function_device)
        return CheckedEnergy(function, self.min_length, self.max_length, placement)

    def _checked_prior(self, prior: Sampler) -> CheckedPrior:
        placement = Placement(self.function_device)
        return CheckedPrior(prior, len(self.vocabulary), self.max_length, placement)

    def _probed(self, function: Callable[..., torch.Tensor], *beta: float) -> list[float]:
        """Its values on a fixed batch, unless it needs a GPU, which the driver may lack."""
        return [] if self.function_device == "cuda" else function(self._probe, *beta).tolist()

    @cached_property
    def _probe(self) -> Batch:
        generator, shape = stream(0, "probe"), (256, self.max_length)
        tokens = torch.randint(len(self.vocabulary), shape, generator=generator)
        lengths = torch.randint(self.min_length, shape[1] + 1, (shape[0], 1), generator=generator)
        return Batch(tokens.masked_fill(torch.arange(shape[1]) >= lengths, PAD))

    @cached_property
    def _files(self) -> dict[str, str]:
        return read_files(self.feature)

    def _parsed(self, spec: str) -> Feature:
        return parse_feature(spec, self.vocabulary, Resources(self._files))

    def identity(self) -> Json:
        values = self._probed(self._checked(self.log_energy))
        code = {"log_energy": fingerprint(self.log_energy, values)}
        if self.path:
            code["path"] = fingerprint(self.path, self._probed(self._checked(self.path), 1.0))
        if self.prior is not None:
            values = self._probed(self._checked_prior(self.prior).log_prob)
            code["prior"] = fingerprint(self.prior, values)
        for spec in self.feature:
            values = measure_all([self._parsed(spec)], self._probe)[:, 0].tolist()
            code[spec] = fingerprint(function_of(spec), values)
        apart = "log_energy", "path", "prior", "function_device"
        options = {k: v for k, v in super().identity().items() if k not in apart}
        return options | {
            "vocabulary": [self.vocabulary.unit, *self.vocabulary.symbols],
            "code": code,
        }

    def needs(self) -> Needs:
        features = map(function_of, self.feature)
        return Needs(modules_of(self.log_energy, self.prior, self.path, *features))

    def default_sizes(self) -> tuple[int, ...]:
        return (32,)

    def default_schedule(self) -> Schedule:
        return Schedule(max_updates=20_000 if self.path else 4000, patience=4, tolerance=0.003)

    def traits(self) -> Traits:
        positive = -math.inf not in self._probed(self._checked(self.log_energy))
        return Traits(self.log_bound is not None, positive, fitted_to_data=False, has_data=False)

    def check(self, size: int, algorithm: Algorithm) -> None:
        super().check(size, algorithm)
        require(size <= MAX_HIDDEN, f"the policy may have at most {MAX_HIDDEN} hidden units")

    def layout(self) -> Layout:
        return layout_without_data(self.feature)

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        seed, bundle = replicate.seed, new_bundle(self.vocabulary)
        lengths = self.min_length, self.max_length
        described(bundle)["energy"] = {"kind": "function", "lengths": lengths}
        generator = stream(seed, "energy", device)
        start = self._start(replicate, generator)
        start.store(bundle, "prior" if self.prior is None else "start")
        problem, pilot = self._problem(start), None
        reference = self._reference(start, generator)
        advice = "give a prior that finds some, or a path of easier energies"
        nothing = f"none of {MOST_DRAWS:,} samples has P(x) > 0: {advice}"
        require(reference.pool.ess or self.path, nothing)
        if reference.pool.ess < VALIDATION_SIZE:
            pilot = self._pilot(problem, derive_seed(seed, "pilot"))
            pilot.store(bundle, "pilot")
            reference = self._reference(EvenMixture(start, pilot), generator)
            require(reference.pool.ess, nothing)
        if not self._sees_everything(problem, reference):
            reference = self._with_missed_modes(bundle, replicate, reference, start, pilot)
        reference.store(bundle)
        sample = reference.validation_sample(problem.target, self.max_length, generator)
        require(sample.ess, nothing)
        sample.store(bundle, "validation_sample")
        evaluation = self.evaluation(bundle, replicate, device)
        described(bundle)["metrics"] = assess_shared(evaluation, generator)
        return bundle

    def _reference(self, proposal: Sampler, generator: torch.Generator) -> Reference:
        energy, sizes = self._checked(self.log_energy), (REFERENCE_ESS, MOST_DRAWS)
        return Reference.draw(energy, proposal, *sizes, generator, FEWEST_DRAWS, self.max_length)

    def _sees_everything(self, problem: Problem, reference: Reference) -> bool:
        """In a tiny space, or under a tight bound on the weights, no mode can hide."""
        bound, pool = problem.log_bound, reference.pool
        if bound is not None and bound - pool.log_z < math.log(HEAVY_SHARE * pool.draws):
            return True
        is_tiny = listing(len(self.vocabulary), self.max_length, most=FEWEST_DRAWS // 50)
        return self.prior is None and is_tiny is not None

    def _with_missed_modes(
        self,
        bundle: Bundle,
        replicate: Replicate,
        reference: Reference,
        start: Network,
        pilot: Model | None,
    ) -> Reference:
        """Adds an explorer to the proposal: a network that is fitted to what the searches find."""
        seed, known = derive_seed(replicate.seed, "modes"), reference.proposal
        generator, lengths = (
            stream(seed, "search", start.device),
            (self.min_length, self.max_length),
        )
        search = ModeSearch(self._checked(self.log_energy), start.symbols, *lengths, generator)
        fitted: Sampler = pilot or self._imitation(start, reference.pool, seed, generator)
        parts, evaluations = [], 0
        for attempt in range(1, MOST_SEARCHES + 1):
            found = search.run(reference, start, fitted)
            evaluations += found.energy_evaluations
            if not len(found.batch) or attempt == MOST_SEARCHES:
                break
            parts.append(found.batch)
            states = Batch.concat(parts)
            even = torch.zeros(len(states), dtype=torch.float64, device=start.device)
            explorer = self._imitation(
                start, Pool(states, even, even, len(states)), seed, generator
            )
            explorer.store(bundle, "explorer")
            log_z, fitted = reference.pool.log_z, EvenMixture(fitted, explorer)
            reference = self._reference(EvenMixture(known, explorer), generator)
            bundle.info["explorer"]["energy_evaluations"] = evaluations
            if abs(reference.pool.log_z - log_z) < HEAVY_SHARE:
                return reference
        if found.proven_share > HEAVY_SHARE or len(found.batch):
            described(bundle)["warnings"].append(
                "a search keeps finding likely sequences that sampling misses, so log Z is too low "
                "and KL cannot be trusted: give a prior that covers p, or a path"
            )
        return reference

    def _imitation(
        self, start: Network, pool: Pool, seed: int, generator: torch.Generator
    ) -> Network:
        """A rough fit to a weighted sample, with dropout so that it spreads around it."""
        data, validation = (
            pool.batch[resample(pool.weights, n, generator)].trimmed() for n in (5000, 500)
        )
        shape = start.symbols, start.max_length, Architecture(dropout=0.25)
        network = Lstm(*shape, seed).to(start.device).start_with_long_memory()
        network.start_from_lengths(data.lengths).scale_output(0.1)
        return fit_to_convergence(network, data, validation, seed, max_updates=300)

    def _start(self, replicate: Replicate, generator: torch.Generator) -> Network:
        """White noise, or an imitation of the user's prior."""
        shape = len(self.vocabulary), self.max_length, Architecture(hidden=replicate.size)
        network = self.network_class()(*shape, replicate.seed)
        network.to(generator.device).start_with_long_memory()
        if self.prior is None:
            return network.make_white_noise(self.min_length, self.max_length)
        return fit_to_sampler(network, self._checked_prior(self.prior), replicate.seed, generator)

    def _pilot(self, problem: Problem, seed: int) -> Model:
        """A rough policy of its own, for a reference sample where the first proposal gives none."""
        algorithm, rounds = DpgOff(swap_test="always"), 0
        training = Training(problem, self.default_schedule(), algorithm.lr, seed)

        def has_had_enough_of_the_true_target() -> bool:
            nonlocal rounds
            rounds += bool(training.state.progress.ess) and not training.state.progress.annealing
            return rounds == PILOT_ROUNDS

        loop.train(algorithm, training, until=has_had_enough_of_the_true_target)
        return training.average

    def _problem(self, start: Network) -> Problem:
        energy = self._checked(self.log_energy)
        path = self._checked(self.path) if self.path else None
        if self.prior is not None:
            prior = self._checked_prior(self.prior)
            return Problem(Target(prior, (), energy, self.log_bound, path), start, None)
        lengths = self.max_length - self.min_length + 1
        rarest = self.max_length * math.log(len(self.vocabulary)) + math.log(lengths)
        bound = None if self.log_bound is None else self.log_bound + rarest
        return Problem(Target(start, (), energy, bound, path), start, None)

    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        start = restore_network(prepared, "prior" if self.prior is None else "start", device)
        reference = restore_reference(prepared, device, start)
        validation_sample = Pool.restore(prepared, "validation_sample", device)
        features = {spec: self._parsed(spec) for spec in self.feature}
        problem = replace(self._problem(start), validation_sample=validation_sample)
        if explorer := prepared.info.get("explorer"):
            spent = explorer["energy_evaluations"]
            problem = replace(problem, cover=reference.proposal, energy_evaluations=spent)
        support = listing(len(self.vocabulary), self.max_length, self.min_length)
        return Evaluation(problem, [reference], features, support=support)
