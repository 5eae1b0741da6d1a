"""Energies and splits as a bundle holds them, for the cache and for trained runs."""

import zlib
from collections.abc import Callable, Iterable

import numpy as np
import torch

from gamrl_ray.checkpoints import add_tensors, tensors_in
from gamrl_ray.energy.checked import CheckedEnergy
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.table import Listed, RewardTable
from gamrl_ray.energy.target import Term, gam_terms
from gamrl_ray.errors import UserError, require
from gamrl_ray.evaluation.description import described
from gamrl_ray.features.feature import Feature
from gamrl_ray.inference.pool import LogEnergy
from gamrl_ray.inference.reference import Reference
from gamrl_ray.models.model import Model
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.sampler import EvenMixture, Sampler
from gamrl_ray.models.twists.stored import restore_dense_twist
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle

MOST_TEXT_BYTES = 10 * 2**20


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


def restore_terms(bundle: Bundle, parse: Callable[[str], Feature]) -> tuple[Term, ...]:
    """A GAM's. Any other energy has none."""
    stored = described(bundle)["energy"]
    if stored["kind"] != "gam":
        return ()
    return gam_terms(parse, stored["features"], stored["weights"], stored["required"])


def restore_given_energy(
    bundle: Bundle, device: torch.device, function: LogEnergy | None
) -> LogEnergy:
    """Of any kind but a GAM. `function` is the user's own energy, which a bundle cannot hold."""
    stored = described(bundle)["energy"]
    if stored["kind"] == "process":
        return MotifProcess(**stored["process"]).log_prob
    if stored["kind"] == "table":
        require(bundle.group("table"), "this run's table is in its private file, which is not here")
        return restore_table(bundle, device)
    if function is None or stored["kind"] != "function":
        raise UserError(
            "this run's energy is a function of yours, which is not stored: pass it as "
            "log_energy, or give --energy"
        )
    return CheckedEnergy(function, *stored["lengths"])


def restore_reference(
    bundle: Bundle, device: torch.device, start: Model | None = None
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
    if "guide" in bundle.info:
        assert isinstance(proposal, Network)
        proposal = restore_dense_twist(bundle, proposal, "guide")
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
