"""A provider whose instances are the test hosts. Unlike Ray's `local`, it keeps cluster.yaml's node types."""

import socket

from ray.autoscaler._private.local.node_provider import LocalNodeProvider
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_NODE_STATUS, TAG_RAY_USER_NODE_TYPE


class Provider(LocalNodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        # A cloud lists the head for its autoscaler, which starts no worker until it sees it.
        if socket.gethostname() == "head":
            tags = {
                TAG_RAY_NODE_KIND: "head",
                TAG_RAY_USER_NODE_TYPE: "head",
                TAG_RAY_NODE_STATUS: "up-to-date",
            }
            self.create_node({}, tags, 1)
