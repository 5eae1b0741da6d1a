"""Node providers for the autoscaler's own process to import."""

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class NoQuota(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments, **named):
        raise NodeLaunchException("MaxSpotInstanceCountExceeded", "the quota is 0", None)
