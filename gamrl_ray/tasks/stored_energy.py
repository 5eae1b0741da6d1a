"""Energies and splits as a bundle holds them, for the cache and for trained runs."""

from dataclasses import asdict

import torch

from gamrl_ray.energy.checked import CheckedEnergy
from gamrl_ray.energy.features import names_a_function, parse_feature
from gamrl_ray.energy.gam import Gam
from gamrl_ray.energy.pool import LogEnergy
from gamrl_ray.energy.process import MotifProcess
from gamrl_ray.energy.reference import Reference
from gamrl_ray.errors import UserError, require
from gamrl_ray.models.network import Network
from gamrl_ray.models.sampler import EvenMixture, Sampler
from gamrl_ray.sequences.batch import Batch
from gamrl_ray.storage import Bundle
from gamrl_ray.tasks.matching import stored_vocabulary


def store_batches(bundle: Bundle, **batches: Batch) -> None:
    for name, batch in batches.items():
        bundle.add(name, {"tokens": batch.packed.cpu().numpy()})


def restore_batch(bundle: Bundle, name: str, device: torch.device) -> Batch:
    return Batch(torch.tensor(bundle.group(name)["tokens"], device=device))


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


def named_code(bundle: Bundle) -> list[str]:
    """The functions that restoring the energy would import."""
    stored = bundle.info["energy"]
    specs = [*stored.get("features", {}).values(), *stored.get("required", [])]
    return list(dict.fromkeys(filter(names_a_function, specs)))


def restore_energy(bundle: Bundle, device: torch.device, function: LogEnergy | None) -> LogEnergy:
    """`function` is the user's own energy, which a bundle cannot hold."""
    stored = bundle.info["energy"]
    energy: LogEnergy
    if stored["kind"] == "function":
        if function is None:
            raise UserError(
                "this run's energy is a function of yours, which is not stored: pass it"
            )
        energy = CheckedEnergy(function, *stored["lengths"])
    elif function is not None:
        raise UserError("this run stores its own energy, so it takes no other")
    elif stored["kind"] == "gam":
        energy = restore_gam(bundle, Network.restore(bundle, "prior", device))
    else:
        energy = MotifProcess(**stored["process"]).log_prob
    known = restore_reference(bundle, device).pool
    require(
        torch.allclose(energy(known.batch), known.log_energy, rtol=1e-5, atol=1e-2),
        "the energy or a feature has changed since this run was trained",
    )
    return energy


def restore_reference(
    bundle: Bundle, device: torch.device, start: Network | None = None
) -> Reference:
    """`start` is the stored first network, if the caller has it already."""
    proposal: Sampler
    if bundle.info["energy"]["kind"] == "process":
        proposal = MotifProcess(**bundle.info["energy"]["process"])
    else:
        name = "start" if "start" in bundle.info else "prior"
        proposal = start or Network.restore(bundle, name, device)
    if "pilot" in bundle.info:
        proposal = EvenMixture(proposal, Network.restore(bundle, "pilot", device))
    return Reference.restore(bundle, proposal, device)
