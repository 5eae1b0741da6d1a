"""Energies and splits as a bundle holds them, for the cache and for trained runs."""

import zlib
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from gamrl_ray.checkpoints import add_tensors, tensors_in
from gamrl_ray.energy.checked import CheckedEnergy
from gamrl_ray.energy.gam import Gam
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.table import Listed, RewardTable
from gamrl_ray.errors import UserError, require
from gamrl_ray.evaluation.description import described, stored_vocabulary
from gamrl_ray.features.specs import names_a_function, parse_feature
from gamrl_ray.inference.pool import LogEnergy, Pool
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.policy import Policy
from gamrl_ray.models.sampler import EvenMixture, Sampler
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle

MOST_TEXT_BYTES, CHECKED_SAMPLES = 10 * 2**20, 2000


def store_batches(bundle: Bundle, **batches: Batch) -> None:
    for name, batch in batches.items():
        add_tensors(bundle, name, {"tokens": batch.packed})


def restore_batch(bundle: Bundle, name: str, device: torch.device) -> Batch:
    return Batch(tensors_in(bundle, name, device)["tokens"])


def store_table(bundle: Bundle, table: RewardTable) -> None:
    described(bundle)["energy"] = {"kind": "table"}
    columns = {"tokens": table.sequences.packed, "log_rewards": table.log_rewards}
    add_tensors(bundle, "table", columns)


def restore_table(bundle: Bundle, device: torch.device) -> RewardTable:
    columns = tensors_in(bundle, "table", device)
    return RewardTable(Batch(columns["tokens"]), columns["log_rewards"])


def named_code(bundle: Bundle) -> list[str]:
    """The functions that restoring the energy would import."""
    stored = described(bundle)["energy"]
    specs = [*stored["features"].values(), *stored["required"]] if stored["kind"] == "gam" else []
    return list(dict.fromkeys(filter(names_a_function, specs)))


def restore_energy(bundle: Bundle, device: torch.device, function: LogEnergy | None) -> LogEnergy:
    """`function` is the user's own energy, which a bundle cannot hold."""
    stored = described(bundle)["energy"]
    energy: LogEnergy
    if stored["kind"] == "function":
        if function is None:
            raise UserError(
                "this run's energy is a function of yours, which is not stored: pass it as "
                "log_energy, or give --energy"
            )
        energy = CheckedEnergy(function, *stored["lengths"])
    elif function is not None:
        raise UserError("this run stores its own energy, so it takes no other")
    elif stored["kind"] == "table":
        require(bundle.group("table"), "this run's table is in its private file, which is not here")
        energy = restore_table(bundle, device)
    elif stored["kind"] == "gam":
        parse = partial(parse_feature, vocabulary=stored_vocabulary(bundle))
        energy = Gam(
            restore_network(bundle, "prior", device),
            tuple(map(parse, stored["features"].values())),
            tuple(stored["weights"][name] for name in stored["features"]),
            tuple(map(parse, stored["required"])),
        )
    else:
        energy = MotifProcess(**stored["process"]).log_prob
    if "reference" in bundle.info:
        known = Pool.restore(bundle, "reference", device)
        known = known[torch.arange(0, len(known), len(known) // CHECKED_SAMPLES + 1, device=device)]
        require(
            torch.allclose(energy(known.batch), known.log_energy, rtol=1e-5, atol=1e-2),
            "the energy or a feature has changed since this run was trained",
        )
    return energy


def restore_reference(
    bundle: Bundle, device: torch.device, start: Policy | None = None
) -> Reference:
    """`start` is the stored first network, if the caller has it already."""
    proposal: Sampler
    stored = described(bundle)["energy"]
    if stored["kind"] == "process":
        proposal = MotifProcess(**stored["process"])
    elif stored["kind"] == "table":
        proposal = Listed(restore_batch(bundle, "table", device))
    else:
        name = "start" if "start" in bundle.info else "prior"
        proposal = start or restore_network(bundle, name, device)
    if "pilot" in bundle.info:
        proposal = EvenMixture(proposal, restore_network(bundle, "pilot", device))
    if "explorer" in bundle.info:
        proposal = EvenMixture(proposal, restore_network(bundle, "explorer", device))
    return Reference.restore(bundle, proposal, device)


def store_texts(bundle: Bundle, texts: Iterable[str]) -> None:
    """For judging novelty. Each stored model has a copy, so a large file is left out."""
    joined = "\n".join(sorted(set(texts))).encode()
    if len(joined) <= MOST_TEXT_BYTES:
        bundle.add("file", {"texts": np.frombuffer(zlib.compress(joined), np.uint8)})


def restore_texts(bundle: Bundle) -> list[str] | None:
    stored = bundle.group("file")
    return zlib.decompress(stored["texts"].tobytes()).decode().split("\n") if stored else None
