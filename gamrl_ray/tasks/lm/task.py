"""A GAM whose prior is a pretrained language model, and a policy that samples it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from gamrl_ray.algorithms.dpg_actor_critic import DpgActorCritic
from gamrl_ray.checkpoints import add_tensors
from gamrl_ray.errors import require
from gamrl_ray.evaluation.assessment import Assessment, mean_over_contexts
from gamrl_ray.evaluation.metrics import Evaluation
from gamrl_ray.evaluation.misses import Goals
from gamrl_ray.evaluation.rewards import BEST_OF, correction_figures
from gamrl_ray.features.calls import CALLS
from gamrl_ray.features.feature import measure_all
from gamrl_ray.features.specs import function_of, parse_moments
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.quasi_rejection import Pilot
from gamrl_ray.models.model import Model
from gamrl_ray.models.pretrained.causal import Causal, working_bytes
from gamrl_ray.models.pretrained.loading import (
    activations_a_token,
    load_within_memory,
    parameter_count,
)
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.tuned import LmTuned
from gamrl_ray.options import Space, Tunable
from gamrl_ray.results.layout import Layout
from gamrl_ray.results.records import Point, Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.vocabulary import Codec
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.base import Needs, Outcome, Report
from gamrl_ray.tasks.lm.bank import TRACES
from gamrl_ray.tasks.lm.layout import lm_layout
from gamrl_ray.tasks.lm.options import LmOptions
from gamrl_ray.tasks.lm.preparation import Preparation
from gamrl_ray.tasks.lm.stored import StoredLm
from gamrl_ray.tasks.lm.text_metrics import diversity, word_positions
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.off_policy import OffPolicy
from gamrl_ray.training.on_policy import OnPolicy
from gamrl_ray.training.problem import Problem, Traits
from gamrl_ray.training.rollouts import Rollouts
from gamrl_ray.training.schedule import Schedule
from gamrl_ray.user_code.fingerprints import modules_of

LEARNING_RATES = {"twisted": 1e-2, "lora": 1e-3, "copy": 2e-5}
FEWEST_SAMPLES, MOST_SAMPLES = 64, 1_000_000
# The weights, their average, the best, the proposal, gradients, Adam's two moments, and r.
COPIES_IN_FINE_TUNING = 8
COSTED_PROMPTS, TIMED_DRAWS = 8, 32
# CUDA's own, and the traces.
SPARE_BYTES = 3 * 2**29


@dataclass(frozen=True)
class LmTask(LmOptions):
    """Steer a pretrained language model. A size is the number of samples that training draws."""

    name = "lm"
    size_name = "draws"
    budget_flag = "--size"

    def default_sizes(self) -> tuple[int, ...]:
        return (4000,)

    def default_algorithms(self) -> tuple[str, ...]:
        return ("ppo", "grpo", "rloo", "dpg") if self.reward else ("dpg_off", "dpg_baseline")

    def default_algorithm(self) -> str:
        return "dpg" if self.reward or self.is_twisted() else super().default_algorithm()

    def algorithms(self) -> Mapping[str, Algorithm]:
        suitable = {k: v for k, v in self.ALGORITHMS.items() if not isinstance(v, DpgActorCritic)}
        # The variant of DPG that suits the policy. The forward KL alone takes no notice of a
        # twist's own poor samples, and a reward's objective is the reverse KL.
        name = "f_dpg" if self.is_twisted() else "dpg_off"
        if self.reward and self.is_twisted() and self.masks_every_zero():
            name = "f_dpg_reverse_kl"
        suitable["dpg"] = suitable[name]
        return {
            name: replace(x, lr=LEARNING_RATES[self._policy(x)]) for name, x in suitable.items()
        }

    def _policy(self, algorithm: Algorithm | None) -> str:
        """By default RL fine-tunes the prior itself, as it is used elsewhere."""
        if self.policy != "auto":
            return self.policy
        return "lora" if self.reward and isinstance(algorithm, Rollouts) else "twisted"

    def is_twisted(self, algorithm: Algorithm | None = None) -> bool:
        return self._policy(algorithm) == "twisted"

    def space(self, algorithm: Tunable) -> Space:
        """The bank stands in for the proposal, so there is nothing to swap."""
        keeps_swaps = isinstance(algorithm, OffPolicy) and algorithm.by_token
        return {k: v for k, v in super().space(algorithm).items() if keeps_swaps or "swap" not in k}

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
        schedule = self.schedule(algorithm)
        draws = min(schedule.target_ess, most_draws, size // 8)
        updates = math.ceil(schedule.round_updates * draws / schedule.target_ess)
        if isinstance(algorithm, OnPolicy | Rollouts):
            updates = math.ceil(draws / schedule.batch_size) * getattr(algorithm, "epochs", 1)
        cap = self.max_updates or updates * (size // draws)
        return replace(
            schedule, max_updates=cap, round_updates=updates, target_ess=draws, max_draws=draws
        )

    def traits(self) -> Traits:
        tilting = [*self.weighted_specs, *filter(None, [self.reward])]
        bounded = all(each.span for each in self.parsed(tilting).values())
        return Traits(bounded, positive=not self.require, fitted_to_data=False, has_data=False)

    def masks_every_zero(self) -> bool:
        first = self.split_prompts[0][0]
        return all(each.at(first).automaton for each in self.parsed(self.required_specs).values())

    def check(self, size: int, algorithm: Algorithm) -> None:
        require(
            FEWEST_SAMPLES <= size <= MOST_SAMPLES,
            f"the size (training's draws) must be from {FEWEST_SAMPLES} to {MOST_SAMPLES:,}",
        )
        require(not isinstance(algorithm, DpgActorCritic), "dpg_actor_critic does not suit lm")
        require(
            self.precision != "bfloat16" or self.is_twisted(algorithm) == self.is_twisted(),
            "--precision bfloat16 is for twists: give --policy",
        )
        super().check(size, algorithm)

    def needs(self) -> Needs:
        files = {snapshot.revision: snapshot.files() for snapshot in self.snapshots.values()}
        return Needs(modules_of(*map(function_of, self.specs)), files, self._gpu_bytes())

    def _gpu_bytes(self) -> int:
        each = 2 if self.is_twisted() and self.precision == "bfloat16" else 4
        weights = each * parameter_count(self.snapshots[self.model])
        return (
            weights * self._copies + self._activation_bytes() + working_bytes(weights) + SPARE_BYTES
        )

    def _activation_bytes(self) -> int:
        """What an update keeps for its backward pass. A twist's runs no part of the model."""
        if self._has_only_twists:
            return 0
        prompts = self.contexts(self.split_prompts[0]).inputs
        tokens = self.schedule().batch_size * (prompts.width + self.length)
        return 4 * tokens * activations_a_token(self.snapshots[self.model])

    @property
    def _has_only_twists(self) -> bool:
        return self.is_twisted(Rollouts())

    @property
    def _copies(self) -> int:
        return COPIES_IN_FINE_TUNING if self.policy == "copy" else 1

    def _dtype(self, device: torch.device) -> torch.dtype:
        """r cancels in a twist's weights, so rounding it moves p a little and biases nothing."""
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        is_native = is_native and self._has_only_twists
        is_half = self.precision == "bfloat16" or (self.precision == "auto" and is_native)
        return torch.bfloat16 if is_half and self.is_twisted() else torch.float32

    def _base(self, device: torch.device) -> Causal:
        snapshot = self.snapshots[self.model]
        return load_within_memory(snapshot, device, self._dtype(device), self._copies)

    def layout(self) -> Layout:
        return lm_layout(self.feature_specs, bool(self.reward), bool(self.split_prompts[1]))

    def prepare(self, replicate: Replicate, device: torch.device) -> Bundle:
        return Preparation(self, replicate, self._base(device)).bundle()

    def evaluation(
        self, prepared: Bundle, replicate: Replicate, device: torch.device
    ) -> Evaluation:
        stored = StoredLm(prepared, self.snapshots, self._base(device))
        start: Model = (
            stored.twist(replicate.seed, self.automata)
            if self.is_twisted()
            else self._tuned(stored.prior, self.policy, replicate.seed)
        )
        problem = stored.problem(start)
        seen, *unseen = (
            Evaluation(
                problem,
                list(map(stored.reference, each["references"])),
                stored.target.features,
                goals=Goals(self.targets, parse_moments(self.moment), self.required_specs),
                samples=each["samples"],
                population=each["prompts"],
                proposal=stored.calibrated,
            )
            for each in prepared.info["populations"]
        )
        return replace(seen, unseen=unseen[0] if unseen else None)

    def _tuned(self, prior: LmPrior, policy: str, seed: int) -> LmTuned:
        return LmTuned(prior, self.lora_rank if policy == "lora" else None, seed)

    def first_policy(
        self, problem: Problem, algorithm: Algorithm, seed: int
    ) -> tuple[Model, list[str]]:
        start, prior = problem.start, problem.target.prior
        if not (self.reward and isinstance(algorithm, Rollouts)):
            return start, []
        assert isinstance(prior, LmPrior)
        start = self._tuned(prior, "lora", seed) if self.policy == "auto" else start
        # RL needs no prompt's Z, so it has all the prompts, as the token scores had.
        return start if self.varies_by_prompt else start.given(
            self.contexts(self.split_prompts[0], start.device)
        ), []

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
        return diversity(texts) | word_positions(self.feature_specs, found, self.tokenizer)

    def cost_metrics(
        self, evaluation: Evaluation, policy: Model, found: Assessment, replicate: Replicate
    ) -> Point:
        """On a few prompts, since scoring under the proposal takes as long as drawing from it."""
        if not self.reward:
            return {}
        metrics = {f"kl_best_of_{n}": math.log(n) - (n - 1) / n for n in BEST_OF}
        if replicate.phase != "eval":
            return metrics
        target = replace(evaluation.problem.target, log_z_by_context=None)
        proposal, contexts = (
            evaluation.proposal or policy,
            (found.unseen or found).contexts[:COSTED_PROMPTS],
        )
        generator, context = (
            stream(replicate.seed, "cost", policy.device),
            contexts[0].own.batch.context,
        )
        started, calls = time.perf_counter(), CALLS[self.reward]
        Pool.draw(target, proposal.given(context and context.first(1)), TIMED_DRAWS, generator)
        seconds, calls = time.perf_counter() - started, CALLS[self.reward] - calls
        each = [
            correction_figures(
                target, x.cover, proposal.log_prob(x.cover.batch), seconds / TIMED_DRAWS
            )
            for x in contexts
        ]
        metrics |= mean_over_contexts(each, (evaluation.unseen or evaluation).population)
        for suffix in ("", "_error"):
            metrics[f"corrected_calls{suffix}"] = (
                metrics[f"corrected_draws{suffix}"] * calls / TIMED_DRAWS
            )
        return metrics

    def run(
        self,
        prepared: Bundle,
        replicate: Replicate,
        algorithm: Algorithm,
        report: Report,
        device: torch.device,
    ) -> Outcome:
        before = CALLS[self.reward or ""]
        outcome = super().run(prepared, replicate, algorithm, report, device)
        if self.reward:
            outcome.metrics["reward_calls"] += CALLS[self.reward] - before
        return outcome

    def stored_model(self, prepared: Bundle, policy: Model, found: Assessment) -> Bundle:
        references = [x for each in prepared.info["populations"] for x in each["references"]]
        model = prepared.without(TRACES, "bank", *references)
        for name in ("bank", "populations", *references):  # the last name their prompts
            model.info.pop(name, None)
        policy.store(model, "policy")
        is_half = self._dtype(policy.device) == torch.bfloat16
        model.info["precision"] = "bfloat16" if is_half else "float32"
        if len(model.info["prompts"]) == 1 and not self.reward:
            (own,), features = found.contexts, self.parsed(self.weighted_specs)
            values = measure_all([*features.values()], own.cover.batch)
            add_tensors(model, "pilot", vars(Pilot.of(own.cover, own.log_policy, values)))
        return model
