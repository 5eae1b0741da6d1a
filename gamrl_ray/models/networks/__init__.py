"""The networks that --network can name. A file here holds the class of its name."""

import pkgutil

import torch

from gamrl_ray.errors import require
from gamrl_ray.models.network import Network
from gamrl_ray.storage import Bundle

NETWORKS = [module.name for module in pkgutil.iter_modules(__path__)]


def network_class(kind: str) -> type[Network]:
    require(kind in NETWORKS, f"unknown network {kind!r}: there are {', '.join(NETWORKS)}")
    found: type[Network] = pkgutil.resolve_name(f"{__name__}.{kind}:{kind.title()}")
    return found


def restore_network(bundle: Bundle, name: str, device: torch.device) -> Network:
    """Format 1 names no kind, since it has only the LSTM."""
    return network_class(bundle.info[name].get("kind", "lstm")).restore(bundle, name, device)
