"""Asks a cluster's provider for its head. A program of its own, so that it can be timed out and kept quiet.

It reads cluster configurations on stdin, and prints the first live head's name and SSH arguments, or null.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ray.autoscaler._private.command_runner import SSHOptions
from ray.autoscaler._private.commands import _bootstrap_config
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND


def locate(config: dict[str, Any]) -> dict[str, Any] | None:
    name, place = config["cluster_name"], config["provider"]
    provider = _get_node_provider(place, name)
    if not (heads := provider.non_terminated_nodes({TAG_RAY_NODE_KIND: NODE_KIND_HEAD})):
        return None
    # Only now: finding the key that Ray made would, with no cluster, make a key, a role and a security group.
    auth = (config if "ssh_private_key" in config["auth"] else _bootstrap_config(config))["auth"]
    internal = place.get("use_internal_ips") and not place.get("use_external_head_ip")
    address = (provider.internal_ip if internal else provider.external_ip)(heads[0])
    key = auth.get("ssh_private_key")
    options = SSHOptions(key and str(Path(key).expanduser()), ProxyCommand=auth.get("ssh_proxy_command"))
    return {
        "cluster": name,
        "login": f"{auth['ssh_user']}@{heads[0] if auth.get('ssh_proxy_use_node_id') else address}",
        "ssh_options": options.to_ssh_options_list(timeout=15),
    }


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        head = next(filter(None, map(locate, json.load(sys.stdin))), None)
    print(json.dumps(head))
