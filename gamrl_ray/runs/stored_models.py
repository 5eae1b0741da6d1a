"""What sampling and scoring need of a stored model, for each kind of prior."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Protocol

import torch

from gamrl_ray.checkpoints import tensors_in
from gamrl_ray.errors import require
from gamrl_ray.evaluation import stored
from gamrl_ray.evaluation.description import described, stored_vocabulary
from gamrl_ray.evaluation.metrics import SAMPLES
from gamrl_ray.features import text
from gamrl_ray.features.specs import Feature, parse_feature
from gamrl_ray.inference.enumeration import listing
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.inference.quasi_rejection import Pilot
from gamrl_ray.inference.reference import VALIDATION_SIZE, Reference
from gamrl_ray.models.networks import register_network, stored_kind
from gamrl_ray.models.policy import Policy
from gamrl_ray.models.pretrained.causal import load_within_memory
from gamrl_ray.models.pretrained.snapshots import Access, Snapshot
from gamrl_ray.models.twisted import restore_policy
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle
from gamrl_ray.tasks.lm.stored import Steered, description_of

# Imports the code that a name gives, if the rule allows it. True the first time.
Admit = Callable[[str], bool]


# A pilot lists a space of up to this many sequences, and is then exact.
MOST_LISTED = 20_000


class Codec(Protocol):
    def decode(self, batch: Batch) -> list[str]: ...

    def tokens_of(self, text: str) -> list[int]: ...

    def __len__(self) -> int: ...


class Sequences:
    """Of the networks that are trained from scratch."""

    # Samples at a time.
    chunk = 20_000
    # What a token's id adds to it, and the ids that end a sequence.
    offset, ends = 1, (0,)

    def __init__(self, bundle: Bundle, device: torch.device, admit: Admit) -> None:
        self.bundle, self.device, self.admit = bundle, device, admit
        self.codec: Codec = stored_vocabulary(bundle)
        # A twist has no length cap of its own, but its prior's.
        network = "policy_prior" if "policy_prior" in bundle.info else "policy"
        self.max_length: int = bundle.info[network]["max_length"]

    def network(self, name: str) -> Policy:
        info = self.bundle.info
        require(name in info, "this run's prior is an object of yours, which is not stored")
        for kind in (stored_kind(self.bundle, x) for x in (name, f"{name}_prior") if x in info):
            if ":" in kind and self.admit(kind):
                register_network(kind)
        return restore_policy(self.bundle, name, self.device)

    @property
    def targets(self) -> dict[str, float]:
        """The moments that the user asked for."""
        energy = described(self.bundle)["energy"]
        return energy.get("targets", {}) if energy["kind"] == "gam" else {}

    def energy(self, function: LogEnergy | None) -> LogEnergy:
        for name in stored.named_code(self.bundle):
            self.admit(name)
        return stored.restore_energy(self.bundle, self.device, function)

    def requirements(self) -> dict[str, Feature]:
        energy = described(self.bundle)["energy"]
        return self._parsed({x: x for x in energy["required"]} if energy["kind"] == "gam" else {})

    def weighted_features(self) -> dict[str, Feature]:
        energy = described(self.bundle)["energy"]
        return self._parsed(energy["features"] if energy["kind"] == "gam" else {})

    def _parsed(self, specs: dict[str, str]) -> dict[str, Feature]:
        for name in set(specs.values()) & set(stored.named_code(self.bundle)):
            self.admit(name)
        return {k: parse_feature(spec, stored_vocabulary(self.bundle)) for k, spec in specs.items()}

    @cached_property
    def support(self) -> Batch | None:
        """Every sequence that p may give, if they are few."""
        if described(self.bundle)["energy"]["kind"] == "table":
            return stored.restore_batch(self.bundle, "table", self.device)
        every = listing(len(self.codec), self.max_length, most=MOST_LISTED)
        return every().to(self.device) if every else None

    def pilot(self) -> Pilot | None:
        """None is stored, since these networks are quick to sample."""
        return None

    @property
    def pilot_draws(self) -> int:
        """Fewer for long sequences or a slow feature, where the run kept fewer too."""
        kept = len(self.bundle.arrays.get("reference/log_energy", range(SAMPLES)))
        return min(max(kept, 500), SAMPLES)

    def reference(self, energy: LogEnergy, generator: torch.Generator) -> Reference:
        if "reference" in self.bundle.info:
            whole = stored.restore_reference(self.bundle, self.device)
            return whole.thinned_to(SAMPLES, generator)
        prior, sizes = self.network("prior"), (VALIDATION_SIZE, 20 * SAMPLES)
        return Reference.draw(energy, prior, *sizes, generator, SAMPLES, prior.max_length)


class Pretrained:
    """Of a language model, under one prompt."""

    chunk, offset, pilot_draws = 500, 0, 256
    support: Batch | None = None

    def __init__(
        self,
        bundle: Bundle,
        device: torch.device,
        admit: Admit,
        is_trusted: Callable[[str], bool],
        prompt: str | None,
        cache: Path | None,
    ) -> None:
        info, snapshots = description_of(bundle), {}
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
        trained = self.steered.info["prompts"]
        require(
            trained or prompt is not None,
            "this run's prompts are in its private file, which is not here: give --prompt",
        )
        self.prompt = self.steered.prompts([trained[0] if prompt is None else prompt])
        # With several prompts, a moment is a mean over them, and no goal for any one.
        self._is_only_prompt = len(trained) == 1 and prompt in (None, trained[0])
        self.targets = info["targets"] if self._is_only_prompt else {}
        self.codec: Codec = self.steered.tokenizer
        self.ends, self.max_length = tuple(self.steered.tokenizer.ends), info["length"]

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

    def weighted_features(self) -> dict[str, Feature]:
        return {spec: self._features[spec] for spec in self.steered.info["energy"]["weights"]}

    def pilot(self) -> Pilot | None:
        """The evaluation's samples, which spare a slow model a pilot of its own."""
        tensors = tensors_in(self.steered.bundle, "pilot", self.steered.device)
        return Pilot(**tensors) if tensors and self._is_only_prompt else None

    def reference(self, energy: LogEnergy, generator: torch.Generator) -> Reference:
        proposal, n = self.steered.twist(0).given(self.prompt), self.pilot_draws
        return Reference.draw(energy, proposal, n // 4, 4 * n, generator, n)
