"""A GAM whose prior is a pretrained language model, and a policy that samples it."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from gamrl_ray import progress
from gamrl_ray.algorithms.dpg_actor_critic import DpgActorCritic
from gamrl_ray.checkpoints import add_tensors
from gamrl_ray.energy.target import gam_terms
from gamrl_ray.errors import require
from gamrl_ray.evaluation.assessment import Assessment
from gamrl_ray.evaluation.metrics import Evaluation, moments_with_errors, observe
from gamrl_ray.evaluation.misses import Goals
from gamrl_ray.features.feature import measure_all
from gamrl_ray.features.specs import function_of, parse_moments
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.quasi_rejection import Pilot
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.causal import (
    Causal,
    activations_a_token,
    load_within_memory,
    parameter_count,
)
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.tuned import LmTuned
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.results.layout import Layout, Panel, Quantity
from gamrl_ray.results.model_files import keep_private
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.vocabulary import Codec
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Needs
from gamrl_ray.tasks.lm.options import LmOptions
from gamrl_ray.tasks.lm.preparing import Fitted, LmFitter
from gamrl_ray.tasks.lm.stored import LmDescription, StoredLm, store_pool
from gamrl_ray.tasks.lm.text_metrics import diversity, word_positions
from gamrl_ray.tasks.matching.layout import KL, TARGET_CE, layout
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.on_policy import OnPolicy
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.user_code.fingerprints import modules_of

LEARNING_RATES = {"twisted": 1e-2, "lora": 1e-3, "copy": 2e-5}
FEWEST_SAMPLES, MOST_SAMPLES = 64, 1_000_000
# Training takes a prompt for each of these many samples, and so does the evaluation.
SAMPLES_A_PROMPT, FEWEST_ASSESSED = 64, 4
# The weights, their average, the best, the proposal, gradients, Adam's two moments, and r.
COPIES_IN_FINE_TUNING = 8
WORKING_BYTES = 2 * 2**30


@dataclass(frozen=True)
class LmTask(LmOptions):
    """Steer a pretrained language model. A size is the number of samples that training draws."""

    name = "lm"
    size_name = "draws"
    budget_flag = "--size"

    def default_sizes(self) -> tuple[int, ...]:
        return (4000,)

    def default_algorithms(self) -> tuple[str, ...]:
        return ("dpg_off", "dpg_baseline")

    def algorithms(self) -> Mapping[str, Algorithm]:
        suitable = {k: v for k, v in self.ALGORITHMS.items() if not isinstance(v, DpgActorCritic)}
        return {name: replace(x, lr=LEARNING_RATES[self.policy]) for name, x in suitable.items()}

    def is_twisted(self, algorithm: Algorithm | None = None) -> bool:
        return self.policy == "twisted"

    def default_schedule(self) -> Schedule:
        return Schedule(1, 8, 32, averaged_updates=10, target_ess=256, linear_decay=True)

    def twisted_schedule(self) -> Schedule:
        """An update costs little beside a sample, so each sample is used several times."""
        return Schedule(1, 12, 64, target_ess=256, linear_decay=True)

    def settings(self, derived: bool = True) -> Json:
        usual = self._sized(self.default_sizes()[0], self.ALGORITHMS["dpg_off"])
        own = super().settings(derived) | {"max_updates": usual.max_updates}
        if not (derived or self.max_updates):
            del own["max_updates"]  # it follows the number of draws
        return own

    def _sized(self, size: int, algorithm: Algorithm, most_draws: int = MOST_SAMPLES) -> Schedule:
        schedule = self.schedule()
        draws = min(schedule.target_ess, most_draws, size // 8)
        updates = math.ceil(schedule.round_updates * draws / schedule.target_ess)
        if isinstance(algorithm, OnPolicy):
            updates = math.ceil(draws / schedule.batch_size)
        cap = self.max_updates or updates * (size // draws)
        return replace(
            schedule, max_updates=cap, round_updates=updates, target_ess=draws, max_draws=draws
        )

    def traits(self) -> Traits:
        bounded = all(each.span for each in self.parsed(self.weighted_specs).values())
        return Traits(bounded, positive=not self.require, fitted_to_data=False, has_data=False)

    def masks_every_zero(self) -> bool:
        return all(each.automaton for each in self.parsed(self.required_specs).values())

    def check(self, size: int, algorithm: Algorithm) -> None:
        require(
            FEWEST_SAMPLES <= size <= MOST_SAMPLES,
            f"the size (training's draws) must be from {FEWEST_SAMPLES} to {MOST_SAMPLES:,}",
        )
        require(not isinstance(algorithm, DpgActorCritic), "dpg_actor_critic does not suit lm")
        super().check(size, algorithm)

    def needs(self) -> Needs:
        files = {snapshot.revision: snapshot.files() for snapshot in self.snapshots.values()}
        return Needs(modules_of(*map(function_of, self.specs)), files, self._gpu_bytes())

    def _gpu_bytes(self) -> int:
        each = 2 if self.is_twisted() and self.precision == "bfloat16" else 4
        weights = each * self._copies * parameter_count(self.snapshots[self.model])
        return weights + self._activation_bytes() + WORKING_BYTES

    def _activation_bytes(self) -> int:
        """What an update keeps for its backward pass. A twist's runs no part of the model."""
        if self.is_twisted():
            return 0
        prompts = self.contexts(self.split_prompts[0]).inputs
        tokens = self.schedule().batch_size * (prompts.width + self.length)
        return 4 * tokens * activations_a_token(self.snapshots[self.model])

    @property
    def _copies(self) -> int:
        return COPIES_IN_FINE_TUNING if self.policy == "copy" else 1

    def _dtype(self, device: torch.device) -> torch.dtype:
        """r cancels in a twist's weights, so rounding it moves p a little and biases nothing."""
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        is_half = self.precision == "bfloat16" or (self.precision == "auto" and is_native)
        return torch.bfloat16 if is_half and self.is_twisted() else torch.float32

    def _base(self, device: torch.device) -> Causal:
        snapshot = self.snapshots[self.model]
        return load_within_memory(snapshot, device, self._dtype(device), self._copies)

    def layout(self) -> Layout:
        shown = [Quantity(spec, f"moment_policy:{spec}") for spec in self.specs]
        shown += [
            Quantity("KL(π‖r)", "kl_from_prior"),
            Quantity("KL on unseen prompts", "kl_unseen"),
        ]
        shown += [Quantity("distinct bigrams", "distinct_2"), Quantity("self-BLEU", "self_bleu")]
        return layout(
            objective=TARGET_CE,
            size_label="samples",
            ratios=[],
            panels=[Panel("kl", "KL from p", "kl", {"r": "kl_prior"})]
            + [Panel.of_moments(number, spec) for number, spec in enumerate(self.specs)],
            comparison=[KL, *shown],
            notes=["KL is in nats a sequence, given its prompt."],
        )

    def _trained_prompts(self, size: int) -> list[str]:
        return self.split_prompts[0][: size // SAMPLES_A_PROMPT]

    def _populations(self, size: int) -> dict[str, list[str]]:
        """The prompts that figures are means over, by the name of their reference samples."""
        kinds = {
            "reference": self._trained_prompts(size),
            "reference_unseen": self.split_prompts[1],
        }
        return {name: texts for name, texts in kinds.items() if texts}

    def _assessed(self, size: int, population: str) -> dict[str, str]:
        """A random choice of its prompts, by the names of their reference samples."""
        texts = self._populations(size)[population]
        count = max(size // 4 // SAMPLES_A_PROMPT, FEWEST_ASSESSED)
        chosen = random.Random("assessed").sample(texts, count) if len(texts) > count else texts
        return {f"{population} {n}": text for n, text in enumerate(chosen)}

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        size, generator = replicate.size, stream(replicate.seed, "weights", device)
        texts, specs = self._trained_prompts(size), {spec: spec for spec in self.weighted_specs}
        terms = gam_terms(self.parsed(self.specs).__getitem__, specs, {}, self.required_specs)
        model = self._base(device), self.tokenizer.ends, self.contexts(texts, device), self.length
        fitter = LmFitter(*model, terms, [*self.targets.values()], generator)
        fitted = fitter.fit(min(max(size // 16, 32), 384), size // (2 if self.targets else 4))
        bundle, room = self._described(fitted, texts), fitted.prior.traces.capacity // 3
        validation = fitted.pool.thinned_to(min(max(size // 16, 32), 500, room), generator)
        store_pool(bundle, "validation", validation, fitted.prior)
        metrics = bundle.info["metrics"]
        metrics |= moments_with_errors("prior", observe(fitted.target.features, fitted.from_prior))
        metrics |= {f"moment_data:{name}": mean for name, mean in self.example_moments.items()}
        generator = stream(replicate.seed, "reference", device)
        with progress.stage("drawing the reference sample"):
            for assessed in (self._assessed(size, each) for each in self._populations(size)):
                for name, text in assessed.items():
                    draws = max(size // 4 // len(assessed), 32)
                    pool = self._sample_of_p(fitted, text, draws, generator)
                    threshold = pool.threshold_for(fitted.prior.traces.capacity // 2)
                    store_pool(bundle, name, pool.thinned(threshold, generator), fitted.prior)
                    bundle.info[name]["threshold"] = threshold
        if self.prompts:
            keep_private(bundle, "prompts", "validation")
        return bundle

    def _sample_of_p(
        self, fitted: Fitted, prompt: str, draws: int, generator: torch.Generator
    ) -> Pool:
        proposal = fitted.proposal.given(self.contexts([prompt], generator.device))
        pool = Pool.draw(fitted.target, proposal, draws, generator)
        while not pool.ess and pool.draws < 16 * draws:  # one prompt may be far harder than most
            pool = Pool.concat([pool, Pool.draw(fitted.target, proposal, pool.draws, generator)])
        require(pool.ess, f"no sample after {prompt[:30]!r} meets the requirements: raise --size")
        return pool

    def _described(self, fitted: Fitted, prompts: list[str]) -> Bundle:
        table = fitted.proposal.table if isinstance(fitted.proposal, Twisted) else None
        warnings, offered = list(fitted.warnings), len(self.split_prompts[0])
        if len(prompts) < offered:
            warnings.append(f"training has {len(prompts)} of its {offered} prompts: raise --size")
        info = LmDescription(
            kind="lm",
            model=self.model,
            snapshots={
                k: {"name": v.name, "revision": v.revision} for k, v in self.snapshots.items()
            },
            remote_code=self.trust_remote_code,
            pickles=self.allow_pickle,
            length=self.length,
            precision=self.precision,
            chat=self.uses_chat,
            drops_first_space=self.tokenizer.drops_first_space,
            prompts=prompts,
            energy={
                "kind": "gam",
                "features": {spec: spec for spec in self.weighted_specs},
                "weights": fitted.target.weights,
                "required": self.required_specs,
                "targets": self.targets,
            },
            log_z=fitted.log_z.tolist(),
            metrics={},
            warnings=warnings,
        )
        bundle = Bundle({**info})
        scales = {"mean": fitted.scales.mean, "deviation": fitted.scales.deviation}
        add_tensors(bundle, "prior", scales | {"classes": fitted.prior.classes.of_token.int()})
        add_tensors(bundle, "table", table.state_dict() if table else {})
        return bundle

    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        stored, size = StoredLm(prepared, self.snapshots, self._base(device)), replicate.size
        start: Model = (
            stored.twist(replicate.seed, self.automata)
            if self.is_twisted()
            else LmTuned(
                stored.prior, self.lora_rank if self.policy == "lora" else None, replicate.seed
            )
        )
        problem = stored.problem(start)
        seen, *unseen = (
            Evaluation(
                problem,
                [stored.reference(*each) for each in self._assessed(size, name).items()],
                stored.target.features,
                goals=Goals(self.targets, parse_moments(self.moment), self.required_specs),
                samples=min(max(size // 4, 64), 2000),
                population=len(prompts),
            )
            for name, prompts in self._populations(size).items()
        )
        return replace(seen, unseen=unseen[0] if unseen else None)

    def first_policy(
        self, problem: Problem, algorithm: Algorithm, seed: int
    ) -> tuple[Model, list[str]]:
        return problem.start, []

    def schedule_for(self, problem: Problem, algorithm: Algorithm, size: int) -> Schedule:
        """A round's samples must fit among the traces that the prior keeps."""
        assert isinstance(problem.target.prior, LmPrior)
        return self._sized(size, algorithm, problem.target.prior.traces.capacity // 3)

    def codec(self, prepared: Bundle) -> Codec:
        return self.tokenizer

    def extra_metrics(
        self, policy: Model, found: Assessment, replicate: Replicate, generator: torch.Generator
    ) -> Point:
        texts = self.tokenizer.decode(found.own)
        return diversity(texts) | word_positions(self.specs, found, self.tokenizer)

    def stored_model(self, prepared: Bundle, policy: Model, found: Assessment) -> Bundle:
        references = [name for name in prepared.info if name.startswith("reference")]
        model = prepared.without(*references)
        policy.store(model, "policy")
        is_half = self._dtype(policy.device) == torch.bfloat16
        model.info["precision"] = "bfloat16" if is_half else "float32"
        if len(model.info["prompts"]) == 1:
            (own,), features = found.contexts, self.parsed(self.weighted_specs)
            values = measure_all([*features.values()], own.cover.batch)
            add_tensors(model, "pilot", vars(Pilot.of(own.cover, own.log_policy, values)))
        return model
