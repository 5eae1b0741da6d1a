"""The frozen model as the prior r."""

import torch
from torch import Tensor

from gamrl_ray.models.devices import batching_for
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.classes import TokenClasses
from gamrl_ray.models.pretrained.policy import LmPolicy, entries, probabilities
from gamrl_ray.models.pretrained.traces import Trace, Traces, keys_of
from gamrl_ray.sequences.batch import END, Batch


class LmPrior(LmPolicy):
    """Its traces are a run's own, so that no result depends on what a worker ran before."""

    kind = "pretrained"

    def __init__(
        self, base: Causal, classes: TokenClasses, prompts: Batch, max_length: int
    ) -> None:
        super().__init__(base, classes, prompts, max_length)
        self.traces = Traces(base.embeddings.shape[1], len(classes), max_length)

    def remember(self, batch: Batch, packed: Tensor, log_probs: Tensor) -> Tensor:
        self._kept(batch, packed, log_probs)
        return self.first_log_prob(batch)

    def _kept(self, batch: Batch, packed: Tensor, log_probs: Tensor) -> list[Tensor]:
        rows = zip(keys_of(batch), packed, batch.lengths.tolist(), log_probs.tolist(), strict=True)
        return [self.traces.put(key, own[: length + 1], score) for key, own, length, score in rows]

    @torch.no_grad()
    def _traced(self, batch: Batch) -> list[Tensor]:
        _, targets, counted = (each.T for each in self.class_ids(batch))
        logits, features = self.base.forced(batch, targets.shape[1])
        probs, tokens = probabilities(logits), batch.padded_to(targets.shape[1]).tokens
        log_masses = self.classes.masses(probs).log()
        chosen = entries(log_masses, targets)
        within = (entries(probs, tokens.clamp(min=0)).log() - chosen) * (targets != END)
        log_probs = ((chosen + within) * counted).double().sum(1)
        return self._kept(batch, Trace(features, log_masses, within).packed(), log_probs)

    def trace(self, batch: Batch) -> Trace:
        """The model runs only for sequences that are not remembered."""
        found = dict(enumerate(map(self.traces.get, keys_of(batch))))
        missing = [row for row, packed in found.items() if packed is None]
        size = max(1, batching_for(self.device).floats_an_update // self.symbols // self.max_length)
        for rows in (missing[start : start + size] for start in range(0, len(missing), size)):
            part = batch[torch.tensor(rows, device=self.device)]
            found |= zip(rows, self._traced(part), strict=True)
        return self.traces.stacked([each for each in found.values() if each is not None])

    def _log_prob(self, batch: Batch) -> Tensor:
        return self.first_log_prob(batch)

    def first_log_prob(self, batch: Batch) -> Tensor:
        """log r as it first came out, so that it cancels in every weight.

        In bfloat16 it differs by tenths of a nat between sampling and scoring.
        """
        keys, known = keys_of(batch), self.traces.log_probs
        scores = {key: known[key] for key in keys if key in known}
        for key in scores:
            known.move_to_end(key)
        if missing := [row for row, key in enumerate(keys) if key not in scores]:
            self._traced(batch[torch.tensor(missing, device=self.device)])
            scores |= {keys[row]: known[keys[row]] for row in missing}
        return torch.tensor([scores[key] for key in keys], dtype=torch.float64, device=self.device)
