"""A run's policy as a logits processor, so that transformers' own `generate` samples it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gamrl_ray.errors import require
from gamrl_ray.models.devices import full_precision
from gamrl_ray.models.pretrained.guided import Guided, Steering
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.sequences.batch import END, Batch, Context, Prompt
from gamrl_ray.tasks.lm.stored import StoredLm


class PolicyLogits:
    """A twist reads the model's hidden states, which no processor is given. So it runs its own.

    A mixture's components go side by side, and count by their chance of the tokens so far.
    """

    def __init__(self, lm: StoredLm, prompts: Sequence[Prompt] | None) -> None:
        require(
            prompts or not (lm.fields or lm.tokenizer.has_encoder),
            "this run needs the rows or the sources that you generate for: give them as `prompts`",
        )
        self.lm, self.prompts, self.policy = lm, prompts, lm.trained
        self._seen: Tensor | None = None

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens, classes = input_ids.to(self.lm.device), self.lm.prior.classes.of_token
        ids = self._advance(tokens) if self._goes_on(tokens) else self._start(tokens)
        self._seen = tokens
        if self._position >= self.policy.max_length:
            only_end = (
                torch.arange(scores.shape[1], device=scores.device) != self.lm.tokenizer.ends[0]
            )
            return torch.zeros_like(scores).masked_fill(only_end, -torch.inf)
        with full_precision():
            log_masses, _ = self._stepper.step(self._state, ids)
        own = self._state.prior if isinstance(self.policy, Twisted) else self._state
        log_probs = own.probs.log() + (log_masses.T - own.log_masses).index_select(1, classes)
        self._log_joint = self._log_shares[..., None] + log_probs.unflatten(
            0, self._log_shares.shape
        )
        mixed = self._log_joint.logsumexp(1).to(scores)
        # What an earlier processor has ruled out stays so.
        return mixed.masked_fill(scores.isneginf(), -torch.inf)

    def _goes_on(self, tokens: Tensor) -> bool:
        """Whether each row is one of the last call's with a token more."""
        seen = self._seen
        if seen is None or tokens.shape != (len(seen), seen.shape[1] + 1):
            return False
        return self._position < self.policy.max_length and bool(self._parents(tokens).any(1).all())

    def _parents(self, tokens: Tensor) -> Tensor:
        """`[row, row before]`. Beam search reorders rows, but only among those of one prompt."""
        assert self._seen is not None
        return (tokens[:, None, :-1] == self._seen).all(2) & (self._index[:, None] == self._index)

    def _start(self, tokens: Tensor) -> Tensor:
        context, policy = self._context(tokens), self.policy
        guided = policy.prior if isinstance(policy, Twisted) else None
        guide = guided.guide if isinstance(guided, Guided) else None
        shares = [
            guide.log_shares(context.prompt(x)) if guide else [0.0] for x in context.index.tolist()
        ]
        self._log_shares, self._position = torch.tensor(shares, device=tokens.device), 0
        self._index, (n, parts) = context.index, self._log_shares.shape
        context = replace(context, index=context.index.repeat_interleave(parts))
        self._stepper = policy.given(context).stepper()
        self._state: Any = self._stepper.start(n * parts, context)
        if guide:
            components = torch.arange(parts, device=tokens.device).repeat(n)
            self._state.prior.steering = Steering.of(guide, context, components)
        return tokens.new_full((n * parts,), END)

    def _context(self, tokens: Tensor) -> Context:
        if self.prompts is None:
            rows = [self.lm.tokenizer.without_padding(row) for row in tokens.tolist()]
            distinct = list(dict.fromkeys(map(tuple, rows)))
            prompts = [Prompt(self.lm.tokenizer.text_of(list(row))) for row in distinct]
            index = tokens.new_tensor([distinct.index(tuple(row)) for row in rows])
            return replace(Context.of(Batch.of(distinct).to(tokens.device), prompts), index=index)
        repeats, rest = divmod(len(tokens), len(self.prompts))
        require(not rest, f"generate has {len(tokens)} sequences for {len(self.prompts)} prompts")
        context = self.lm.contexts(list(self.prompts))
        return replace(context, index=context.index.repeat_interleave(repeats))

    def _advance(self, tokens: Tensor) -> Tensor:
        matches, parts = self._parents(tokens), self._log_shares.shape[1]
        own = torch.arange(len(tokens), device=tokens.device)
        parents = own.where(matches.diagonal(), matches.long().argmax(1))
        if not torch.equal(parents, own):
            rows = parents[:, None] * parts + torch.arange(parts, device=tokens.device)
            self._state = self._stepper.select(self._state, rows.flatten())
        self._log_shares = self._log_joint[parents, :, tokens[:, -1]].log_softmax(1)
        self._position += 1
        return (tokens[:, -1] + 1).repeat_interleave(parts)
