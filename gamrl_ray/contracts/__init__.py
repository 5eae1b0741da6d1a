"""The contract suite: an algorithm or a network, compared with exact enumeration."""

from typing import Any, cast

from gamrl_ray.algorithms import ALGORITHMS
from gamrl_ray.contracts.algorithms import ALGORITHM_CHECKS
from gamrl_ray.contracts.networks import NETWORK_CHECKS, small_network
from gamrl_ray.errors import require
from gamrl_ray.models.devices import run_conditions
from gamrl_ray.models.network import Network
from gamrl_ray.models.networks import NETWORKS, register_network
from gamrl_ray.training.algorithm import Algorithm
from gamrl_ray.training.on_policy import Conditional
from gamrl_ray.user_code.algorithms import AlgorithmSpec, resolve
from gamrl_ray.user_code.importing import import_function


def check(method: AlgorithmSpec | type[Network]) -> list[str]:
    """Gives what held. Raises AssertionError, with the figures, at the first that does not."""
    found = (
        import_function(method)
        if isinstance(method, str) and ":" in method and "(" not in method
        else method
    )
    with run_conditions():
        if found in NETWORKS or (isinstance(found, type) and issubclass(found, Network)):
            network = small_network(register_network(cast(Any, found)))
            return [each(network) for each in NETWORK_CHECKS]
        name, algorithm = resolve(cast(Any, found), ALGORITHMS)
        require(
            isinstance(algorithm, Algorithm) and not isinstance(algorithm, Conditional),
            f"{name} does not match an unconditional energy, so there is no suite for it",
        )
        return [passed for each in ALGORITHM_CHECKS if (passed := each(cast(Algorithm, algorithm)))]
