"""The networks that --network can name. A file here holds the class of its name."""

import pkgutil

import torch

from gamrl_ray.errors import UserError, require
from gamrl_ray.models.network import Network
from gamrl_ray.storage import Bundle
from gamrl_ray.user_code.fingerprints import is_plug_in
from gamrl_ray.user_code.importing import import_class, name_of

NETWORKS = [module.name for module in pkgutil.iter_modules(__path__)]
# The user's own, by kind. Restoring never imports one, since a stored file may be anyone's.
PLUG_INS: dict[str, type[Network]] = {}


def register_network(network: str | type[Network]) -> type[Network]:
    """The class of one of ours, of `module:Class`, or the class itself."""
    if isinstance(network, str) and network in NETWORKS:
        network = f"{__name__}.{network}:{network.title()}"
    if isinstance(network, str) and ":" in network:
        network = import_class(network, Network, "a subclass of Network")
    found = PLUG_INS.get(network) if isinstance(network, str) else network
    if not (isinstance(found, type) and issubclass(found, Network)):
        raise UserError(
            f"unknown network {network!r}: there are {', '.join(NETWORKS)}, and module:Class"
        )
    if is_plug_in(found):
        found.kind = name_of(found)
        PLUG_INS[found.kind] = found
    return found


def restore_network(bundle: Bundle, name: str, device: torch.device) -> Network:
    kind = bundle.info[name]["kind"]
    require(
        kind in NETWORKS or kind in PLUG_INS,
        f"this run's network is a class of yours, {kind}: give it to load_run as `network`",
    )
    return (PLUG_INS.get(kind) or register_network(kind)).restore(bundle, name, device)
