"""Fine-tuning a pretrained model: all of its weights, or LoRA's adapters (Hu et al. 2022)."""

import copy
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gamrl_ray.errors import UserError
from gamrl_ray.models.model import Scores
from gamrl_ray.models.network import NEVER
from gamrl_ray.models.pretrained.causal import Causal
from gamrl_ray.models.pretrained.language_model import LanguageModel
from gamrl_ray.models.pretrained.prior import LmPrior
from gamrl_ray.models.pretrained.snapshots import library
from gamrl_ray.seeding import global_stream
from gamrl_ray.sequences.batch import END, Batch
from gamrl_ray.storage import Json


class LmTunedScores(Scores):
    policy: "LmTuned"

    def __init__(self, policy: "LmTuned", batch: Batch) -> None:
        super().__init__(policy, batch)
        steps = slice(policy.max_length)
        self._ids = self.inputs[steps], self.targets[steps], self.counted[steps]
        (self._ends,) = (policy.classes.of_token == END).nonzero(as_tuple=True)

    @cached_property
    def _forced(self) -> tuple[Tensor, Tensor]:
        logits, features = self.policy.network().forced(self.batch, len(self.targets))
        return logits.log_softmax(2), features.detach()

    @property
    def _by_token(self) -> Tensor:
        return self._forced[0]

    @cached_property
    def features(self) -> Tensor:
        return self._forced[1].transpose(0, 1)

    @cached_property
    def next_tokens(self) -> Tensor:
        """With every end token merged into id 0."""
        end = self._by_token[..., self._ends].logsumexp(2, keepdim=True)
        return torch.cat([end, self._by_token.index_fill(2, self._ends, NEVER)], 2).permute(1, 2, 0)

    @cached_property
    def tokens(self) -> Tensor:
        # One gather, since each has a gradient as large as all the logits.
        ends = self._ends.expand(*self.targets.T.shape, -1)
        picked = self._by_token.gather(
            2, torch.cat([(self.targets.T[..., None] - 1).clamp(min=0), ends], 2)
        )
        return (
            picked[..., 1:].logsumexp(2).T.where(self.targets == END, picked[..., 0].T)
            * self.counted
        )


class LmTuned(LanguageModel):
    """It holds only the weights that it trains, so snapshots and stored runs share the rest."""

    kind = "pretrained_tuned"

    def __init__(self, prior: LmPrior, lora_rank: int | None, seed: int) -> None:
        base = prior.base if lora_rank is None else _with_adapters(prior.base, lora_rank, seed)
        super().__init__(base, prior.classes, prior.contexts, prior.max_length)
        trained = {
            name: each
            for name, each in base.model.named_parameters()
            if lora_rank is None or "lora_" in name
        }
        self.lora_rank, self.names = lora_rank, list(trained)
        self.weights = nn.ParameterList(each.detach().clone() for each in trained.values())

    def description(self) -> Json:
        return {"lora_rank": self.lora_rank, "names": self.names}

    def network(self) -> Causal:
        return replace(self.base, weights=dict(zip(self.names, self.weights, strict=True)))

    def score(self, batch: Batch) -> LmTunedScores:
        return LmTunedScores(self, self.in_context(batch))


def lora_config(rank: int, **more: object) -> Any:
    return library("peft").LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", **more)


def _with_adapters(base: Causal, rank: int, seed: int) -> Causal:
    peft = library("peft")
    model = copy.deepcopy(base.model, {id(each): each for each in base.model.parameters()})
    config = lora_config(rank)
    with global_stream(seed, "lora"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        try:
            peft.inject_adapter_in_model(config, model)
        except ValueError:  # as for Mamba, whose kernels read their layers' weights directly
            raise UserError(
                f"peft cannot put LoRA on every linear layer of a {model.config.model_type} "
                "model: use --policy twisted or --policy copy"
            ) from None
    return replace(base, model=model.eval().requires_grad_(False))
