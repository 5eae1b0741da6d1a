"""The frozen language model as the prior r."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from gamrl_ray.models.devices import batching_for
from gamrl_ray.models.model import Scores, Trace, pick
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.classes import TokenClasses
from gamrl_ray.models.pretrained.language_model import (
    LanguageModel,
    LmState,
    entries,
    probabilities,
)
from gamrl_ray.models.pretrained.traces import Key, Traces, keys_of, packed_trace
from gamrl_ray.sequences.batch import END, Batch, Context


class _TracedScores(Scores):
    policy: "LmPrior"

    @cached_property
    def tokens(self) -> Tensor:
        trace, (_, targets, counted) = (
            self.policy.trace(self.batch),
            self.policy.class_ids(self.batch),
        )
        return (pick(trace.log_masses, targets) + trace.log_within) * counted


class LmPrior(LanguageModel):
    """It keeps the traces of its samples, so that a twist's update never runs the model.

    They are a run's own, so that no result depends on what a worker ran before.
    """

    kind = "pretrained"

    def __init__(
        self, base: Causal, classes: TokenClasses, prompts: Context, max_length: int
    ) -> None:
        super().__init__(base, classes, prompts, max_length)
        self.traces = Traces(base.embeddings.shape[1], len(classes), max_length)

    def score(self, batch: Batch) -> Scores:
        return _TracedScores(self, self.in_context(batch))

    def draw_within(
        self, state: LmState, classes: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        ids, log_within = super().draw_within(state, classes, generator)
        if state.history is not None:
            state.history.append((state.rows, self._packed_step(state, ids, log_within)))
        return ids, log_within

    def _packed_step(self, state: LmState, ids: Tensor, log_within: Tensor) -> Tensor:
        return packed_trace(state.features, state.log_masses, log_within)

    def remember(self, state: LmState, batch: Batch) -> Tensor:
        assert state.history
        packed = state.features.new_zeros(len(batch), len(state.history), sum(self.traces.sizes))
        for step, (rows, trace) in enumerate(state.history):
            packed[rows, step] = trace
        _, log_probs = self._keep(batch, packed)
        return self.log_prob_of_chunk(batch) - log_probs

    def _keep(self, batch: Batch, packed: Tensor) -> tuple[list[Tensor], Tensor]:
        """From traces `[sequence, step, ...]`. Gives each one as it is kept, and its log r."""
        log_probs = self._log_prob_by(self.traces.unpacked(packed.transpose(0, 1)), batch)
        keys = keys_of(batch)
        scores = self._scores_to_keep(batch, keys, packed, log_probs)
        rows = zip(keys, packed, batch.lengths.tolist(), scores, strict=True)
        return [self.traces.put(key, own[: n + 1], score) for key, own, n, score in rows], log_probs

    def _scores_to_keep(
        self, batch: Batch, keys: list[Key], packed: Tensor, log_probs: Tensor
    ) -> list[float]:
        return log_probs.tolist()

    def _log_prob_by(self, trace: Trace, batch: Batch) -> Tensor:
        _, targets, counted = self.class_ids(batch)
        return ((pick(trace.log_masses, targets) + trace.log_within) * counted).double().sum(0)

    @torch.no_grad()
    def _run_on(self, batch: Batch) -> list[Tensor]:
        targets = self.class_ids(batch)[1].T
        logits, features = self.base.forced(batch, targets.shape[1])
        probs, tokens = probabilities(logits), batch.padded_to(targets.shape[1]).tokens
        log_masses = self.classes.masses(probs).log()
        log_within = entries(probs, tokens.clamp(min=0)).log() - entries(log_masses, targets)
        return self._keep(batch, packed_trace(features, log_masses, log_within * (targets != END)))[
            0
        ]

    def packed_traces(self, batch: Batch) -> list[Tensor]:
        """The model runs only for sequences that are not remembered."""
        found = dict(enumerate(map(self.traces.get, keys_of(batch))))
        missing = [row for row, packed in found.items() if packed is None]
        size = max(1, batching_for(self.device).floats_an_update // self.symbols // self.max_length)
        for rows in (missing[start : start + size] for start in range(0, len(missing), size)):
            part = batch[torch.tensor(rows, device=self.device)]
            found |= zip(rows, self._run_on(part), strict=True)
        return [each for each in found.values() if each is not None]

    def trace(self, batch: Batch) -> Trace:
        trace = self.traces.stacked(self.packed_traces(batch))
        # A trace that was made again rounds differently. Its first step makes up the difference.
        rounding = torch.zeros_like(trace.log_masses[:, 0])
        rounding[0] = self.log_prob_of_chunk(batch) - self._log_prob_by(trace, batch)
        return replace(trace, log_within=trace.log_within + rounding)

    def log_prob_of_chunk(self, batch: Batch) -> Tensor:
        """log r as it first came out, so that it cancels in every weight.

        In bfloat16 it differs by tenths of a nat between sampling and scoring.
        """
        keys, known = keys_of(batch), self.traces.log_probs
        scores = {key: known[key] for key in keys if key in known}
        for key in scores:
            known.move_to_end(key)
        if missing := [row for row, key in enumerate(keys) if key not in scores]:
            self._run_on(batch[torch.tensor(missing, device=self.device)])
            scores |= {keys[row]: known[keys[row]] for row in missing}
        return torch.tensor([scores[key] for key in keys], dtype=torch.float64, device=self.device)
