"""Restoring a twisted policy on its prior."""

from collections.abc import Callable

import torch

from gamrl_ray.checkpoints import tensors_in
from gamrl_ray.models.model import Model
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.twists.heads import DenseHead, Head
from gamrl_ray.models.twists.table import TwistTable
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.storage import Bundle


def restore_twisted(
    bundle: Bundle, prior: Model, make_head: Callable[[TwistTable], Head], name: str = "policy"
) -> Twisted:
    tensors = tensors_in(bundle, name)
    table = TwistTable(*(tensors[f"table.{part}"] for part in ("classes", "moves", "increments")))
    policy = Twisted(prior, table, make_head(table))
    policy.is_calibrated = bundle.info[name]["is_calibrated"]
    policy.load_state_dict(prior.state_dict(prefix="prior.") | tensors)
    return policy


def restore_policy(bundle: Bundle, device: torch.device) -> Model:
    """Of a run whose networks were trained from scratch."""
    if bundle.info["policy"]["kind"] != Twisted.kind:
        return restore_network(bundle, "policy", device)
    return restore_dense_twist(bundle, restore_network(bundle, "policy_prior", device), "policy")


def restore_dense_twist(bundle: Bundle, prior: Network, name: str) -> Twisted:
    has_memory = f"{name}/head.memory.table" in bundle.arrays
    return restore_twisted(
        bundle, prior, lambda table: DenseHead(prior, table, has_memory, 0), name
    )
