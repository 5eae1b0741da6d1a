"""Energies and splits as a bundle holds them, for the cache and for trained runs."""

from dataclasses import asdict

import torch

from gamrl_ray.energy.features import parse_feature
from gamrl_ray.energy.gam import Gam
from gamrl_ray.energy.pool import LogEnergy
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.reference import Reference
from gamrl_ray.errors import UserError
from gamrl_ray.models.network import Network
from gamrl_ray.models.sampler import EvenMixture, Sampler
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle
from gamrl_ray.tasks.matching import stored_vocabulary


def store_batches(bundle: Bundle, **batches: Batch) -> None:
    for name, batch in batches.items():
        bundle.add(name, {"tokens": batch.tokens.short().cpu().numpy()})


def restore_batch(bundle: Bundle, name: str, device: torch.device) -> Batch:
    return Batch(torch.tensor(bundle.group(name)["tokens"], device=device).long())


def store_gam(bundle: Bundle, gam: Gam, specs: dict[str, str], required: tuple[str, ...]) -> None:
    assert isinstance(gam.prior, Network)
    gam.prior.store(bundle, "prior")
    bundle.info["energy"] = {
        "kind": "gam",
        "features": specs,
        "weights": dict(zip(specs, gam.weights, strict=True)),
        "required": list(required),
    }


def store_process(bundle: Bundle, process: MotifProcess) -> None:
    bundle.info["energy"] = {"kind": "process", "process": asdict(process)}


def restore_gam(bundle: Bundle, prior: Network) -> Gam:
    stored, vocabulary = bundle.info["energy"], stored_vocabulary(bundle)
    return Gam(
        prior,
        tuple(parse_feature(spec, vocabulary) for spec in stored["features"].values()),
        tuple(stored["weights"][name] for name in stored["features"]),
        tuple(parse_feature(spec, vocabulary) for spec in stored["required"]),
    )


def restore_energy(bundle: Bundle, prior: Network) -> LogEnergy:
    stored = bundle.info["energy"]
    if stored["kind"] == "gam":
        return restore_gam(bundle, prior)
    if stored["kind"] == "process":
        return MotifProcess(**stored["process"]).log_prob
    raise UserError("this run's energy is a function of yours, which is not stored: pass it in")


def restore_reference(bundle: Bundle, prior: Network) -> Reference:
    proposal: Sampler = prior
    if bundle.info["energy"]["kind"] == "process":
        proposal = MotifProcess(**bundle.info["energy"]["process"])
    elif "pilot" in bundle.info:
        proposal = EvenMixture(prior, Network.restore(bundle, "pilot", prior.device))
    return Reference.restore(bundle, proposal, prior.device)
