"""Restoring a twisted policy on its prior."""

from collections.abc import Callable

import torch

from gamrl_ray.checkpoints import tensors_in
from gamrl_ray.models.model import Model
from gamrl_ray.models.networks import restore_network
from gamrl_ray.models.twists.heads import DenseHead, Head
from gamrl_ray.models.twists.table import TwistTable
from gamrl_ray.models.twists.twisted import Twisted
from gamrl_ray.storage import Bundle


def restore_twisted(
    bundle: Bundle, prior: Model, make_head: Callable[[TwistTable], Head]
) -> Twisted:
    tensors = tensors_in(bundle, "policy")
    table = TwistTable(*(tensors[f"table.{name}"] for name in ("classes", "moves", "increments")))
    policy = Twisted(prior, table, make_head(table))
    policy.is_calibrated = bundle.info["policy"]["is_calibrated"]
    policy.load_state_dict(prior.state_dict(prefix="prior.") | tensors)
    return policy


def restore_policy(bundle: Bundle, device: torch.device) -> Model:
    """Of a run whose networks were trained from scratch."""
    if bundle.info["policy"]["kind"] != Twisted.kind:
        return restore_network(bundle, "policy", device)
    prior = restore_network(bundle, "policy_prior", device)
    has_memory = "policy/head.memory.table" in bundle.arrays
    return restore_twisted(bundle, prior, lambda table: DenseHead(prior, table, has_memory, seed=0))
