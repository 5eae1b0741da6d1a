"""What the trials of an lm cell share: its prompts, its target, its guide and its samples."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import torch

from gamrl_ray import progress
from gamrl_ray.checkpoints import add_tensors
from gamrl_ray.energy.target import Target, Term, gam_terms
from gamrl_ray.energy.twisting import CombinedAutomaton
from gamrl_ray.errors import require
from gamrl_ray.evaluation.metrics import moments_with_errors, observe
from gamrl_ray.features.calls import CALLS
from gamrl_ray.inference.pool import Pool
from gamrl_ray.inference.reference import KEEP_ALL
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.results.model_files import keep_private
from gamrl_ray.results.records import Replicate
from gamrl_ray.seeding import stream
from gamrl_ray.sequences.batch import Batch, Prompt
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.lm import bank
from gamrl_ray.tasks.lm.fitting import Fitted, LmFitter
from gamrl_ray.tasks.lm.grouping import Grouping, grouped
from gamrl_ray.tasks.lm.options import LmOptions
from gamrl_ray.tasks.lm.stored import LmDescription, cover_of, reward_term, store_guide

# Training takes a prompt for each of these many samples, and so does the evaluation. A reward's
# weights are tame beside a rare feature's, so it spreads its samples over more prompts.
SAMPLES_A_PROMPT, SAMPLES_A_REWARDED_PROMPT, FEWEST_ASSESSED = 64, 16, 4
# Where each has an automaton of its own, which takes a second to build and stays in memory.
MOST_VARYING_PROMPTS, MOST_TRIED = 24, 200
# Of the bank. A fine-tuned model has to run on all of them at each measurement, so it gets fewer.
VALIDATION_SHARE, MOST_VALIDATION, MOST_TUNED_VALIDATION = 8, 500, 64


@dataclass(frozen=True)
class Preparation:
    task: LmOptions
    replicate: Replicate
    base: Causal

    @property
    def _device(self) -> torch.device:
        return self.base.embeddings.device

    @cached_property
    def _terms(self) -> tuple[Term, ...]:
        task = self.task
        specs = {spec: spec for spec in task.weighted_specs}
        return gam_terms(
            task.parsed(task.feature_specs).__getitem__, specs, {}, task.required_specs
        )

    @property
    def _only_rewards(self) -> bool:
        return not (self._terms or self.task.varies_by_prompt)

    def _can_be_met(self, prompt: Prompt) -> bool:
        required = [
            replace(x, feature=x.feature.at(prompt)) for x in self._terms if x.weight is None
        ]
        shape = len(self.task.tokenizer), self.task.length
        found = CombinedAutomaton.of(required, Batch.of([]), *shape, bounded=False)
        return bool(found.automaton.steps_to_accept()[0] <= self.task.length)

    def _possible(self, prompts: list[Prompt], count: int) -> list[Prompt]:
        """The first that can meet the requirements within the length."""
        if not self.task.varies_by_prompt:
            return prompts[:count]
        return list(
            islice(filter(self._can_be_met, prompts[:MOST_TRIED]), min(count, MOST_VARYING_PROMPTS))
        )

    @cached_property
    def _prompts(self) -> list[Prompt]:
        """Those of the bank."""
        each = 2 * SAMPLES_A_REWARDED_PROMPT if self._only_rewards else SAMPLES_A_PROMPT
        found = self._possible(self.task.split_prompts[0], self.replicate.size // each)
        require(
            found and self._can_be_met(found[0]),
            f"no text of {self.task.length} tokens meets the requirements: raise --length",
        )
        return found

    def bundle(self) -> Bundle:
        task, size, calls = self.task, self.replicate.size, CALLS[self.task.reward or ""]
        generator = stream(self.replicate.seed, "weights", self._device)
        prompts = task.contexts(self._prompts, self._device)
        wider = (
            task.contexts(task.split_prompts[0][: size // 4], self._device)
            if self._only_rewards
            else prompts
        )
        with progress.stage("grouping the tokens"):
            grouping = grouped(
                self.base, task.tokenizer.ends, prompts, task.length, self._terms, generator
            )
        reward = reward_term(task.reward, task.kl_coef, task.tokenizer, task.resources)
        target, goals = Target(grouping.prior, self._terms, reward=reward), [*task.targets.values()]
        fitted = LmFitter(target, grouping.prior, goals, grouping.covered, wider, generator).fit(
            size
        )
        bundle = self._described(fitted, grouping)
        self._store_bank(bundle, fitted, grouping.prior, generator)
        with progress.stage("drawing the reference sample"):
            bundle.info["populations"] = self._store_references(bundle, fitted, grouping.prior)
        metrics = bundle.info["metrics"]
        metrics |= moments_with_errors("prior", observe(fitted.target.features, fitted.from_prior))
        metrics |= {f"moment_data:{name}": mean for name, mean in task.example_moments.items()}
        metrics |= {"reward_calls": CALLS[task.reward] - calls} if task.reward else {}
        if task.prompts:
            keep_private(bundle, "prompts", "fields", "validation")
        return bundle

    def _traced(self, fitted: Fitted) -> LmPrior | None:
        return fitted.proposal if self.task.is_twisted() else None

    def _store_bank(
        self, bundle: Bundle, fitted: Fitted, prior: LmPrior, generator: torch.Generator
    ) -> None:
        """Where there are enough prompts, validation has its own."""
        pool, traced = fitted.bank, self._traced(fitted)
        assert pool.batch.context is not None
        places = torch.arange(len(pool), device=self._device)
        keys = pool.batch.context.index if len(self._prompts) >= 2 * VALIDATION_SHARE else places
        held = keys % max(VALIDATION_SHARE, len(pool) // MOST_VALIDATION) == 0
        validation, rest = (replace(pool[rows], draws=int(rows.sum())) for rows in (held, ~held))
        if not (validation.ess and rest.ess):
            validation, rest = pool.thinned_to(MOST_VALIDATION, generator), pool
        if traced is None:
            even = validation.log_energy - fitted.log_z[validation.batch.context.index]  # type: ignore[union-attr]
            thinned = replace(validation, log_energy=even).thinned_to(
                MOST_TUNED_VALIDATION, generator
            )
            by_prompt = fitted.log_z[thinned.batch.context.index]  # type: ignore[union-attr]
            validation = replace(thinned, log_energy=thinned.log_energy + by_prompt)
        is_banked = traced is None or bank.fits(len(pool), traced)
        bank.store_pool(bundle, "validation", validation, prior, traced if is_banked else None)
        if is_banked:
            bank.store_pool(bundle, "bank", rest, prior, traced)
        bundle.info["draws"] = self.replicate.size

    def _store_references(self, bundle: Bundle, fitted: Fitted, prior: LmPrior) -> list[Json]:
        """For a random choice of training's prompts, and of those that it never sees.

        A search ranks by the validation sample, so its runs get small ones.
        """
        generator, populations = stream(self.replicate.seed, "reference", self._device), []
        cover, size, traced = (
            cover_of(fitted.proposal, prior),
            self.replicate.size,
            self._traced(fitted),
        )
        each = SAMPLES_A_REWARDED_PROMPT if self._only_rewards else SAMPLES_A_PROMPT
        kinds = {"reference": self._prompts, "reference_unseen": self.task.split_prompts[1]}
        for population, prompts in kinds.items():
            share = 4 if self.replicate.phase == "eval" else 32
            if self._only_rewards and self.task.prompts:  # the unseen ones are what counts
                share = max(share, 8 if population == "reference_unseen" else 16)
            count = max(size // share // each, FEWEST_ASSESSED)
            chosen = self._possible(random.Random("assessed").sample(prompts, len(prompts)), count)
            names = [f"{population} {number}" for number in range(len(chosen))]
            draws = max(size // share // max(len(chosen), 1), min(each, 32))
            pools = self._samples_of_p(fitted.target, cover, chosen, draws, generator)
            for name, prompt, pool in zip(names, chosen, pools, strict=True):
                most = prior.traces.capacity // 2
                threshold = (
                    KEEP_ALL if self.task.reward and len(pool) <= most else pool.threshold_for(most)
                )
                is_banked = bank.fits(4 * size // share, fitted.proposal)
                bank.store_pool(
                    bundle,
                    name,
                    pool.thinned(threshold, generator),
                    prior,
                    traced if is_banked else None,
                )
                bundle.info[name] |= {"threshold": threshold, "prompt": list(prompt)}
            samples = min(max(size // share, 64), 2000)
            populations += [
                {"references": names, "samples": samples, "prompts": len(prompts)}
            ] * bool(names)
        return populations

    def _samples_of_p(
        self,
        target: Target,
        cover: LmPrior,
        prompts: list[Prompt],
        draws: int,
        generator: torch.Generator,
    ) -> Iterator[Pool]:
        contexts = [self.task.contexts([each], self._device) for each in prompts]
        pools = Pool.draw_each(target, cover, contexts, draws, generator) if prompts else []
        for context, pool in zip(contexts, pools, strict=True):
            while (
                not pool.ess and pool.draws < 16 * draws
            ):  # one prompt may be far harder than most
                pool = Pool.concat(
                    [pool, Pool.draw(target, cover.given(context), pool.draws, generator)]
                )
            shown = repr(context.texts[0][:30])
            require(pool.ess, f"no sample after {shown} meets the requirements: raise --size")
            yield pool

    def _described(self, fitted: Fitted, grouping: Grouping) -> Bundle:
        task, prompts = self.task, self._prompts
        warnings, offered = grouping.warnings + fitted.warnings, len(task.split_prompts[0])
        # A look-ahead serves new prompts as well as these, unless a moment is a mean over them.
        if len(prompts) < offered and task.targets:
            warnings.append(f"training has {len(prompts)} of its {offered} prompts: raise --size")
        info = LmDescription(
            kind="lm",
            model=task.model,
            snapshots={
                k: {"name": v.name, "revision": v.revision} for k, v in task.snapshots.items()
            },
            remote_code=task.trust_remote_code,
            pickles=task.allow_pickle,
            length=task.length,
            precision=task.precision,
            chat=task.uses_chat,
            drops_first_space=task.tokenizer.drops_first_space,
            prompts=[each.text for each in prompts],
            fields=[each.fields for each in prompts],
            has_fields=task.resources.has_fields,
            column=task.column,
            prompt_template=task.prompt_template,
            reward=task.reward,
            kl_coef=task.kl_coef,
            energy={
                "kind": "gam",
                "features": {spec: spec for spec in task.weighted_specs},
                "weights": fitted.target.weights,
                "required": task.required_specs,
                "targets": task.targets,
                "files": dict(task.resources.files),
            },
            log_z=fitted.log_z.tolist(),
            metrics={},
            warnings=warnings,
        )
        bundle, scales = Bundle({**info}), grouping.scales
        own = {"mean": scales.mean, "deviation": scales.deviation, "labels": grouping.labels}
        add_tensors(bundle, "prior", own | {"classes": grouping.prior.classes.of_token.int()})
        if fitted.guide:
            store_guide(bundle, fitted.guide)
        return bundle
