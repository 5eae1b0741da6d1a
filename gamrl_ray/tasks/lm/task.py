"""A GAM whose prior is a pretrained language model, and a policy that samples it."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from gamrl_ray import progress
from gamrl_ray.algorithms.dpg_actor_critic import DpgActorCritic
from gamrl_ray.checkpoints import add_tensors
from gamrl_ray.errors import require
from gamrl_ray.evaluation.metrics import observe, thin_evidence
from gamrl_ray.evaluation.misses import Goals, energy_misses, policy_misses
from gamrl_ray.features.specs import parse_moments
from gamrl_ray.inference.pool import Pool
from gamrl_ray.models.pretrained.causal import (
    Causal,
    activations_a_token,
    load_within_memory,
    parameter_count,
)
from gamrl_ray.models.pretrained.policy import LmPolicy
from gamrl_ray.models.pretrained.tuned import LmTuned
from gamrl_ray.models.pretrained.twisted import LmTwisted
from gamrl_ray.results.layout import Layout, Panel, Quantity
from gamrl_ray.results.model_files import keep_private
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Outcome, Report, exhibit
from gamrl_ray.tasks.lm.assessment import (
    Assessment,
    assess,
    diversity,
    misses_over_prompts,
    moments_with_errors,
    prompts_table,
    word_positions,
)
from gamrl_ray.tasks.lm.options import LmOptions
from gamrl_ray.tasks.lm.preparing import Fitted, LmFitter
from gamrl_ray.tasks.lm.stored import LmDescription, Steered, store_pool
from gamrl_ray.tasks.matching.base import moments_table, training_warnings
from gamrl_ray.tasks.matching.layout import KL, TARGET_CE, layout
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.loop import Training
from gamrl_ray.training.monitor import Monitor
from gamrl_ray.training.on_policy import OnPolicy
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.schedule import Schedule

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

    def derived_settings(self) -> list[str]:
        return super().derived_settings() + ([] if self.max_updates else ["max_updates"])

    def settings(self) -> Json:
        usual = self._sized(self.default_sizes()[0], self.ALGORITHMS["dpg_off"])
        return super().settings() | {"max_updates": usual.max_updates}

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
            f"a size is training's samples here, from {FEWEST_SAMPLES} to {MOST_SAMPLES:,}",
        )
        require(not isinstance(algorithm, DpgActorCritic), "dpg_actor_critic does not suit lm")
        super().check(size, algorithm)

    def gpu_bytes(self) -> int:
        each = 2 if self.is_twisted() and self.precision == "bfloat16" else 4
        weights = each * self._copies * parameter_count(self.snapshots[self.model])
        return weights + self._activation_bytes() + WORKING_BYTES

    def _activation_bytes(self) -> int:
        """What an update keeps for its backward pass. A twist's runs no part of the model."""
        if self.is_twisted():
            return 0
        prompts = self.tokenizer.prompts(self.split_prompts[0], self.uses_chat, self.length)
        tokens = self.schedule().batch_size * (prompts.width + self.length)
        return 4 * tokens * activations_a_token(self.snapshots[self.model])

    @property
    def _copies(self) -> int:
        return COPIES_IN_FINE_TUNING if self.policy == "copy" else 1

    def _base(self, device: torch.device) -> Causal:
        """r cancels in a twist's weights, so rounding it moves p a little and biases nothing."""
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        is_half = self.precision == "bfloat16" or (self.precision == "auto" and is_native)
        dtype = torch.bfloat16 if is_half and self.is_twisted() else torch.float32
        return load_within_memory(self.snapshots[self.model], device, dtype, self._copies)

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

    def _assessed(self, size: int) -> dict[str, dict[str, str]]:
        """By the suffix of their metrics, and then by the names of their reference samples."""
        count = max(size // 4 // SAMPLES_A_PROMPT, FEWEST_ASSESSED)
        chosen = {
            suffix: random.Random("assessed").sample(texts, count) if len(texts) > count else texts
            for suffix, texts in self._populations(size).items()
        }
        return {
            suffix: {f"reference{suffix} {n}": text for n, text in enumerate(texts)}
            for suffix, texts in chosen.items()
        }

    def _populations(self, size: int) -> dict[str, list[str]]:
        kinds = {"": self._trained_prompts(size), "_unseen": self.split_prompts[1]}
        return {suffix: texts for suffix, texts in kinds.items() if texts}

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        size, generator = replicate.size, stream(replicate.seed, "weights", device)
        texts, base = self._trained_prompts(size), self._base(device)
        prompts = self.tokenizer.prompts(texts, self.uses_chat, self.length).to(device)
        features = self.parsed(self.weighted_specs), self.targets, self.parsed(self.required_specs)
        fitter = LmFitter(base, self.tokenizer.ends, prompts, self.length, *features, generator)
        fitted = fitter.fit(min(max(size // 16, 32), 384), size // (2 if self.targets else 4))
        bundle, known = self._described(fitted, texts), fitter.features | fitter.required
        room = fitted.prior.traces.capacity // 3
        validation = fitted.pool.thinned_to(min(max(size // 16, 32), 500, room), generator)
        store_pool(bundle, "validation", validation, fitted.prior)
        metrics = bundle.info["metrics"]
        metrics |= moments_with_errors("prior", observe(known, fitted.from_prior))
        metrics |= {f"moment_data:{name}": mean for name, mean in self.example_moments.items()}
        generator = stream(replicate.seed, "reference", device)
        with progress.stage("drawing the reference sample"):
            for named in self._assessed(size).values():
                for each in named.items():
                    self._reference(bundle, fitted, *each, size // 4 // len(named), generator)
        if self.prompts:
            keep_private(bundle, "prompts", "validation")
        return bundle

    def _reference(
        self,
        bundle: Bundle,
        fitted: Fitted,
        name: str,
        text: str,
        draws: int,
        generator: torch.Generator,
    ) -> None:
        prompt = self.tokenizer.prompts([text], self.uses_chat, self.length)
        proposal, draws = fitted.proposal.given(prompt), max(draws, 32)
        pool = Pool.draw(fitted.gam, proposal, draws, generator)
        while not pool.ess and pool.draws < 16 * draws:  # one prompt may be far harder than most
            pool = Pool.concat([pool, Pool.draw(fitted.gam, proposal, pool.draws, generator)])
        require(pool.ess, f"no sample after {text[:30]!r} meets the requirements: raise --size")
        threshold = pool.threshold_for(fitted.prior.traces.capacity // 2)
        store_pool(bundle, name, pool.thinned(threshold, generator), fitted.prior)
        bundle.info[name]["threshold"] = threshold

    def _described(self, fitted: Fitted, prompts: list[str]) -> Bundle:
        table = fitted.proposal.table if isinstance(fitted.proposal, LmTwisted) else None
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
                "weights": dict(zip(self.weighted_specs, fitted.gam.weights, strict=True)),
                "required": self.required_specs,
            },
            targets=self.targets,
            log_z=fitted.log_z.tolist(),
            automaton_states=len(table.moves) if table else 0,
            metrics={},
            warnings=warnings,
        )
        bundle = Bundle({**info})
        scales = {"mean": fitted.inputs.mean, "deviation": fitted.inputs.deviation}
        add_tensors(bundle, "prior", scales | {"classes": fitted.prior.classes.of_token.int()})
        add_tensors(bundle, "table", table.state_dict() if table else {})
        return bundle

    def _problem(self, steered: Steered, seed: int) -> Problem:
        start: LmPolicy = (
            steered.twist(seed, self.automata)
            if self.is_twisted()
            else LmTuned(steered.prior, self.lora_rank if self.policy == "lora" else None, seed)
        )
        energy, validation = steered.over_prompts()
        bound = steered.gam(start.prompts).log_bound(self.length)
        bound = None if bound is None else bound - min(steered.info["log_z"])
        leads = self.is_twisted() and self.automata and bool(steered.info["automaton_states"])
        return Problem(energy, steered.prior, start, validation, log_bound=bound, start_leads=leads)

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Algorithm,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        steered, seed = Steered(prepared, self.snapshots, self._base(device)), replicate.seed
        problem, info = self._problem(steered, seed), steered.info
        schedule = self._sized(replicate.size, algorithm, steered.prior.traces.capacity // 3)
        training = Training(problem, schedule, algorithm.lr, seed, Monitor(problem, report))
        metrics, policy = info["metrics"] | algorithm.run(training), training.average
        assert isinstance(policy, LmPolicy)
        with progress.stage("evaluating"):
            seen, assessed, warnings = self._assessment(steered, policy, replicate)
        metrics, texts = metrics | assessed, self.tokenizer.decode(seen.own)
        if self.is_twisted():
            metrics["automaton_states"] = info["automaton_states"] * self.automata
        warnings += training_warnings(training, metrics, is_off=bool(warnings), budget="--size")
        references = [name for each in self._assessed(replicate.size).values() for name in each]
        model = prepared.without(*references)
        policy.store(model, "policy")
        is_half = steered.prior.base.model.dtype == torch.bfloat16
        model.info["precision"] = "bfloat16" if is_half else "float32"
        if len(info["prompts"]) == 1:
            add_tensors(model, "pilot", vars(seen.pilot))
        examples = [exhibit("Samples of π, unpicked", ["text"], [[text] for text in texts[:5]])]
        examples.append(moments_table(self.specs, info["energy"]["weights"], metrics))
        examples += [prompts_table(seen, self.specs)] if self.prompts else []
        return Outcome(metrics, model, examples, info["warnings"] + warnings)

    def _assessment(
        self, steered: Steered, policy: LmPolicy, replicate: Replicate
    ) -> tuple[Assessment, Point, list[str]]:
        generator = stream(replicate.seed, "evaluation", policy.device)
        n = min(max(replicate.size // 4, 64), 2000)
        seen, *unseen = (
            assess(
                steered,
                policy,
                prompts,
                len(self._populations(replicate.size)[suffix]),
                n,
                generator,
            )
            for suffix, prompts in self._assessed(replicate.size).items()
        )
        texts = self.tokenizer.decode(seen.own)
        metrics = seen.metrics | diversity(texts) | word_positions(steered, seen)
        for name, value in unseen[0].metrics.items() if unseen else ():
            figure, colon, spec = name.partition(":")
            metrics[f"{figure}_unseen{colon}{spec}"] = value
        warnings, targets = thin_evidence(seen.trusted_ess), steered.info["targets"]
        features = steered.features
        if len(seen.by_prompt) > 1:
            warnings += misses_over_prompts(targets, metrics)
            features, targets = {spec: features[spec] for spec in self.required_specs}, {}
        goals = Goals(targets, parse_moments(self.moment), self.required_specs)
        under_p = observe(features, seen.target)
        warnings += energy_misses(goals, under_p)
        warnings += policy_misses(goals, under_p, observe(features, seen.own))
        if len(seen.by_prompt) > 1:
            worst, figures = max(seen.by_prompt.items(), key=lambda each: each[1]["kl"])
            progress.tell(
                f"Figures are means over {len(seen.by_prompt)} of training's {metrics['prompts']} "
                f"prompts. The worst is {worst[:80]!r}, with a KL of {figures['kl']:.3g}"
            )
        return seen, metrics, warnings
