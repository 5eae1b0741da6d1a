"""What sampling and scoring need of a stored model, for each kind of prior."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Protocol

import torch

from gamrl_ray.errors import require
from gamrl_ray.evaluation import stored
from gamrl_ray.evaluation.description import described, stored_vocabulary
from gamrl_ray.evaluation.metrics import SAMPLES
from gamrl_ray.features import text
from gamrl_ray.features.specs import Feature, parse_feature
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.networks import register_network, stored_kind
from gamrl_ray.models.policy import Policy
from gamrl_ray.models.pretrained.causal import load_within_memory
from gamrl_ray.models.pretrained.snapshots import Access, Snapshot
from gamrl_ray.models.twisted import restore_policy
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle, validated
from gamrl_ray.tasks.lm.stored import LmDescription, Steered

# Imports the code that a name gives, if the rule allows it. True the first time.
Admit = Callable[[str], bool]


class Codec(Protocol):
    def decode(self, batch: Batch) -> list[str]: ...

    def tokens_of(self, text: str) -> list[int]: ...


class Sequences:
    """Of the networks that are trained from scratch."""

    # Samples for an estimate, and at a time.
    enough, chunk = SAMPLES, 20_000
    # What a token's id adds to it, and the ids that end a sequence.
    offset, ends = 1, (0,)

    def __init__(self, bundle: Bundle, device: torch.device, admit: Admit) -> None:
        self.bundle, self.device, self.admit = bundle, device, admit
        self.codec: Codec = stored_vocabulary(bundle)

    def network(self, name: str) -> Policy:
        info = self.bundle.info
        require(name in info, "this run's prior is an object of yours, which is not stored")
        for kind in (stored_kind(self.bundle, x) for x in (name, f"{name}_prior") if x in info):
            if ":" in kind and self.admit(kind):
                register_network(kind)
        return restore_policy(self.bundle, name, self.device)

    @property
    def has_energy(self) -> bool:
        return described(self.bundle)["energy"]["kind"] != "function"

    def energy(self, function: LogEnergy | None) -> LogEnergy:
        for name in stored.named_code(self.bundle):
            self.admit(name)
        return stored.restore_energy(self.bundle, self.device, function)

    def requirements(self) -> dict[str, Feature]:
        energy, vocabulary = described(self.bundle)["energy"], stored_vocabulary(self.bundle)
        specs = energy["required"] if energy["kind"] == "gam" else []
        for name in set(specs) & set(stored.named_code(self.bundle)):
            self.admit(name)
        return {spec: parse_feature(spec, vocabulary) for spec in specs}

    def reference(self, generator: torch.Generator) -> Reference:
        return stored.restore_reference(self.bundle, self.device)


class Pretrained:
    """Of a language model, under one prompt."""

    enough, chunk, offset, has_energy = 500, 500, 0, True

    def __init__(
        self,
        bundle: Bundle,
        device: torch.device,
        admit: Admit,
        is_trusted: Callable[[str], bool],
        prompt: str | None,
        cache: Path | None,
    ) -> None:
        info, snapshots = validated(LmDescription, bundle.info, "the run's model"), {}
        for given, each in info["snapshots"].items():
            is_allowed = is_trusted(given) or is_trusted(each["name"])
            require(
                is_allowed or not info["remote_code"],
                f"this run lets {given} run code of its own: if you trust it, give --trust {given}",
            )
            access = Access(cache, info["remote_code"], is_allowed and info["pickles"], given)
            snapshots[given] = Snapshot.find(each["name"], each["revision"], access)
        dtype = torch.bfloat16 if info["precision"] == "bfloat16" else torch.float32
        is_twist = "lora_rank" not in bundle.info["policy"]
        base = load_within_memory(
            snapshots[info["model"]], device, dtype if is_twist else torch.float32
        )
        self.steered, self.admit = Steered(bundle, snapshots, base), admit
        self.prompt = self.steered.prompts([info["prompts"][0] if prompt is None else prompt])
        self.codec: Codec = self.steered.tokenizer
        self.ends = tuple(self.steered.tokenizer.ends)

    def network(self, name: str) -> Policy:
        return (self.steered.prior if name == "prior" else self.steered.trained()).given(
            self.prompt
        )

    @cached_property
    def _features(self) -> dict[str, Feature]:
        energy = self.steered.info["energy"]
        for name in filter(text.names_a_function, [*energy["features"], *energy["required"]]):
            self.admit(name)
        self.steered.check_features()
        return self.steered.features

    def energy(self, function: LogEnergy | None) -> LogEnergy:
        require(function is None, "this run stores its own energy, so it takes no other")
        assert self._features
        return self.steered.gam(self.prompt)

    def requirements(self) -> dict[str, Feature]:
        return {spec: self._features[spec] for spec in self.steered.info["energy"]["required"]}

    def reference(self, generator: torch.Generator) -> Reference:
        proposal, n = self.steered.twist(0).given(self.prompt), 2 * self.enough
        return Reference.draw(self.energy(None), proposal, n, n, generator, n)
