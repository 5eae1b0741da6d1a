"""A stored run's prior, policy and target. Only how a model is restored depends on its kind."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch

from gamrl_ray.checkpoints import tensors_in
from gamrl_ray.energy.target import Target, Term
from gamrl_ray.errors import UserError, require
from gamrl_ray.evaluation import stored
from gamrl_ray.evaluation.description import stored_vocabulary
from gamrl_ray.evaluation.metrics import SAMPLES
from gamrl_ray.features.feature import Feature
from gamrl_ray.features.specs import Resources, names_a_function, parse_feature
from gamrl_ray.inference.enumeration import listing
from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.inference.quasi_rejection import Pilot
from gamrl_ray.inference.reference import VALIDATION_SIZE, Reference
from gamrl_ray.models.model import Model
from gamrl_ray.models.networks import register_network, restore_network
from gamrl_ray.models.pretrained.loading import load_within_memory
from gamrl_ray.models.pretrained.snapshots import Access, Snapshot
from gamrl_ray.models.twists.stored import restore_policy
from gamrl_ray.sequences.batch import Batch, Context, Prompt
from gamrl_ray.sequences.json_files import text_at
from gamrl_ray.sequences.prompts import prompt_of
from gamrl_ray.sequences.vocabulary import Codec
from gamrl_ray.storage import Bundle, Json
from gamrl_ray.tasks.lm.stored import StoredLm, description_of

# Imports the code that a name gives, if the rule allows it. True the first time.
Admit = Callable[[str], bool]
# A pilot lists a space of up to this many sequences, and is then exact.
MOST_LISTED = 20_000
CHANGED = "the energy or a feature has changed since this run was trained"


class StoredModels(ABC):
    codec: Codec
    max_length: int
    # How many samples are drawn at a time.
    chunk: int
    # What a token's printed id adds to it, and the printed ids that end a sequence.
    offset: int
    ends: tuple[int, ...]
    # For choosing a threshold: every sequence that p may give, if they are few, or else a number
    # of the policy's samples, unless the run has stored its own.
    support: Batch | None = None
    pilot_draws: int
    pilot: Pilot | None = None

    def __init__(self, bundle: Bundle, device: torch.device, admit: Admit) -> None:
        self.bundle, self.device, self.admit = bundle, device, admit
        # The moments that the user asked for.
        self.targets: dict[str, float] = bundle.info["energy"].get("targets", {})

    @abstractmethod
    def model(self, name: str) -> Model:
        """The "prior" or the "policy"."""

    @abstractmethod
    def reference(self, target: Target, generator: torch.Generator) -> Reference:
        """A sample that covers p whatever the policy does."""

    def proposal(self) -> Model | None:
        """What the target is best sampled from, if that is not the policy."""
        return None

    def reward(self) -> Term | None:
        return None

    @abstractmethod
    def parse(self, spec: str) -> Feature: ...

    @abstractmethod
    def check_unchanged(self, target: Target) -> None:
        """Against stored samples, since the user may have edited a function."""

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        def parse(spec: str) -> Feature:
            if names_a_function(spec):
                self.admit(spec)
            return self.parse(spec)

        return stored.restore_terms(self.bundle, parse)

    def target(self, function: LogEnergy | None) -> Target:
        """`function` is the user's own energy, which no file holds."""
        kind = self.bundle.info["energy"]["kind"]
        require(
            function is None or kind == "function",
            "this run stores its own energy, so it takes no other",
        )
        if kind == "gam":
            target = Target(self.model("prior"), self.terms, reward=self.reward())
        else:
            energy = stored.restore_given_energy(self.bundle, self.device, function)
            target = Target(self.model("policy"), energy=energy)
        self.check_unchanged(target)
        return target


class StoredNetworks(StoredModels):
    """Those that were trained from scratch."""

    chunk, offset, ends = 20_000, 1, (0,)

    def __init__(self, bundle: Bundle, device: torch.device, admit: Admit) -> None:
        super().__init__(bundle, device, admit)
        self.codec = stored_vocabulary(bundle)
        # A twist has no length cap of its own, but its prior's.
        network = "policy_prior" if "policy_prior" in bundle.info else "policy"
        self.max_length = bundle.info[network]["max_length"]
        # Fewer for long sequences or a slow feature, where the run kept fewer too.
        kept = len(bundle.arrays.get("reference/log_energy", range(SAMPLES)))
        self.pilot_draws = min(max(kept, 500), SAMPLES)
        if bundle.group("table"):
            self.support = stored.restore_batch(bundle, "table", device)
        elif every := listing(len(self.codec), self.max_length, most=MOST_LISTED):
            self.support = every().to(device)

    def model(self, name: str) -> Model:
        info = self.bundle.info
        require(name in info, "this run's prior is an object of yours, which is not stored")
        for kind in (info[x]["kind"] for x in (name, f"{name}_prior") if x in info):
            if ":" in kind and self.admit(kind):
                register_network(kind)
        if name == "policy":
            return restore_policy(self.bundle, self.device)
        return restore_network(self.bundle, name, self.device)

    def reference(self, target: Target, generator: torch.Generator) -> Reference:
        if "reference" in self.bundle.info:
            whole = stored.restore_reference(self.bundle, self.device)
            return whole.thinned_to(SAMPLES, generator)
        sizes = VALIDATION_SIZE, 20 * SAMPLES
        return Reference.draw(target, target.prior, *sizes, generator, SAMPLES, self.max_length)

    def parse(self, spec: str) -> Feature:
        return parse_feature(
            spec, self.codec, Resources(self.bundle.info["energy"].get("files", {}))
        )

    def check_unchanged(self, target: Target) -> None:
        if "reference" in self.bundle.info:
            known = Pool.restore(self.bundle, "reference", self.device)
            known = known[torch.arange(0, len(known), len(known) // 2000 + 1, device=self.device)]
            require(torch.allclose(target(known.batch), known.log_energy, 1e-5, 1e-2), CHANGED)


class StoredLanguageModel(StoredModels):
    """Under one prompt."""

    chunk, offset, pilot_draws = 500, 0, 256

    def __init__(
        self,
        bundle: Bundle,
        device: torch.device,
        admit: Admit,
        is_trusted: Callable[[str], bool],
        cache: Path | None,
    ) -> None:
        info, snapshots = description_of(bundle), {}
        super().__init__(bundle, device, admit)
        for given, each in info["snapshots"].items():
            is_allowed = is_trusted(given) or is_trusted(each["name"])
            require(
                is_allowed or not info["remote_code"],
                f"this run lets {given} run code of its own: if you trust it, give --trust {given}",
            )
            access = Access(cache, info["remote_code"], is_allowed and info["pickles"], given)
            snapshots[given] = Snapshot.find(each["name"], each["revision"], access)
        is_half = info["precision"] == "bfloat16" and "lora_rank" not in bundle.info["policy"]
        dtype = torch.bfloat16 if is_half else torch.float32
        self.lm = StoredLm(
            bundle, snapshots, load_within_memory(snapshots[info["model"]], device, dtype)
        )
        self.codec, self.ends = self.lm.tokenizer, tuple(self.lm.tokenizer.ends)
        self.max_length, self._prompt = info["length"], next(iter(self.lm.prompts), None)
        if len(self.lm.prompts) != 1:
            self.targets = {}  # a moment is a mean over the prompts, and no goal for any one
        elif tensors := tensors_in(bundle, "pilot", device):
            self.pilot = Pilot(**tensors)

    def given(self, prompt: Prompt) -> "StoredLanguageModel":
        """It shares the loaded models."""
        other = copy.copy(self)
        if prompt != self._prompt:
            other._prompt, other.targets, other.pilot = prompt, {}, None
        return other

    def prompt_of(self, row: str | Json) -> Prompt:
        """A text is the prompt itself. A row of fields is read as training's file was."""
        if isinstance(row, str):
            return prompt_of({}, row, None, self.lm.fields)
        template = self.lm.info.get("prompt_template")
        text = text_at(row, self.lm.info.get("column"), "the row") if template is None else ""
        return prompt_of(row, text, template, self.lm.fields)

    @property
    def context(self) -> Context:
        if self._prompt is None:
            raise UserError(
                "this run's prompts are in its private file, which is not here: give --prompt"
            )
        return self.lm.contexts([self._prompt])

    def model(self, name: str) -> Model:
        return (self.lm.prior if name == "prior" else self.lm.trained).given(self.context)

    def proposal(self) -> Model | None:
        return self.lm.calibrated and self.lm.calibrated.given(self.context)

    def reward(self) -> Term | None:
        if names_a_function(spec := self.lm.info.get("reward") or ""):
            self.admit(spec)
        return self.lm.reward

    def reference(self, target: Target, generator: torch.Generator) -> Reference:
        proposal, n = self.lm.cover.given(self.context), self.pilot_draws
        return Reference.draw(target, proposal, n // 4, 4 * n, generator, n)

    def parse(self, spec: str) -> Feature:
        return self.lm.parse(spec)

    def check_unchanged(self, target: Target) -> None:
        if "validation" in self.bundle.info:
            known = self.lm.relative_pool("validation", self.lm.prompts)
            found = target.log_tilt(known.batch[:32])
            require(torch.allclose(found, known.log_energy[:32], 1e-5, 1e-2), CHANGED)
