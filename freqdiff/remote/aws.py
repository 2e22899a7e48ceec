"""Set-up steps of cluster.yaml that work within the AWS role from `ray up`, so that nobody edits IAM.

Only the head has that role. It allows EC2 and S3, but not looking up an image by name or giving workers
a role.
"""

import configparser
import json
import sys
import time
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from freqdiff.files import atomically

BOOTSTRAP = Path("~/ray_bootstrap_config.yaml")
AWS_CONFIG = Path("~/.aws/config")
BORROWED = Path("~/.aws/from-head.json")
SECONDS_TO_REUSE = 240  # EC2 renews a role's keys at least five minutes before they expire.


def pin_image() -> None:
    """On the head, replace the image's name with the head's image id, so that workers boot that image."""
    import boto3

    config = json.loads(BOOTSTRAP.expanduser().read_bytes())
    if config["provider"]["type"] != "aws":
        return
    wanted = {
        "tag:ray-cluster-name": [config["cluster_name"]],
        "tag:ray-node-type": ["head"],
        "instance-state-name": ["running"],
    }
    instances = boto3.resource("ec2", config["provider"]["region"]).instances
    [head] = instances.filter(Filters=[{"Name": name, "Values": values} for name, values in wanted.items()])
    nodes = {name: kind["node_config"] for name, kind in config["available_node_types"].items()}
    named = nodes[config["head_node_type"]]["ImageId"]
    for node in nodes.values():
        if node["ImageId"] == named:
            node["ImageId"] = head.image_id
    _write_privately(BOOTSTRAP, json.dumps(config))


def borrow_role() -> None:
    """On a worker, make S3 clients get credentials from `keys`, unless the worker has its own."""
    config = configparser.ConfigParser(interpolation=None)
    config.read(path := AWS_CONFIG.expanduser())
    config.read_dict({"default": {"credential_process": f"{sys.executable} -P -m freqdiff.remote.aws keys"}})
    with atomically(path) as scratch, scratch.open("w") as file:
        config.write(file)


def keys() -> None:
    """On a worker, print the head's short-lived keys. Ray's token already grants full access to the head."""
    path = BORROWED.expanduser()
    if not path.exists() or time.time() - path.stat().st_mtime > SECONDS_TO_REUSE:
        import ray

        from freqdiff.runtime.ray_compat import HEAD

        with redirect_stdout(sys.stderr), ray.init("auto", log_to_driver=False, logging_level="ERROR"):
            found = ray.get(ray.remote(num_cpus=0, resources={HEAD: 0.001})(_own_keys).remote(), timeout=60)
        _write_privately(BORROWED, json.dumps(found))
    print(path.read_text())


def _own_keys() -> dict[str, Any]:
    import boto3

    access_key, secret_key, token, *_ = boto3.Session().get_credentials().get_frozen_credentials()
    return {
        "Version": 1,
        "AccessKeyId": access_key,
        "SecretAccessKey": secret_key,
        "SessionToken": token or "",
        "Expiration": f"{datetime.now(UTC) + timedelta(minutes=10):%Y-%m-%dT%H:%M:%SZ}",
    }


def _write_privately(path: Path, text: str) -> None:
    with atomically(path.expanduser()) as scratch:
        scratch.touch(0o600)
        scratch.write_text(text)


if __name__ == "__main__":
    {"pin-image": pin_image, "borrow-role": borrow_role, "keys": keys}[sys.argv[1]]()
