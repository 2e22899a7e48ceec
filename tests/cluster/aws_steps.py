"""What `ray up`, the head's autoscaler and `ray down` ask of AWS, without their SSH. For moto only."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import boto3
import ray
import yaml
from ray.autoscaler._private.commands import _bootstrap_config
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE
from ray.autoscaler.v2.utils import is_autoscaler_v2
from refusing_ec2 import refusing_ec2

from freqdiff import FreqdiffError
from freqdiff.remote import aws
from freqdiff.runtime.autoscaler import AutoscalerWatchdog
from freqdiff.runtime.cluster import Node
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.prices import hourly_price
from freqdiff.settings.sections import RunSettings
from freqdiff.system import ending_new_children
from freqdiff.terminal import console


def launch(config, provider):
    ec2 = boto3.client("ec2", config["provider"]["region"])

    def create(kind, node_type, node_config):
        [node] = provider.create_node(
            node_config, {TAG_RAY_NODE_KIND: kind, TAG_RAY_USER_NODE_TYPE: node_type}, 1
        )
        return ec2.describe_instances(InstanceIds=[node])["Reservations"][0]["Instances"][0]

    # moto takes an image's name for its ID, so the look-up that EC2 would make is made here.
    image = ec2.describe_images(Filters=[{"Name": "root-device-name", "Values": ["/dev/sda1"]}])["Images"][0]
    types = config["available_node_types"]
    head = create(
        "head", "head", config["head_node"] | types["head"]["node_config"] | {"ImageId": image["ImageId"]}
    )
    with patch.object(aws, "BOOTSTRAP", on_head := Path("on-head.json")):
        on_head.write_text(json.dumps(config))
        aws.pin_image()
    worker = create(
        "worker", "gpu", json.loads(on_head.read_text())["available_node_types"]["gpu"]["node_config"]
    )

    [group] = ec2.describe_security_groups(GroupIds=[head["SecurityGroups"][0]["GroupId"]])["SecurityGroups"]
    policies = boto3.client("iam", config["provider"]["region"]).list_attached_role_policies(
        RoleName="ray-autoscaler-v1"
    )["AttachedPolicies"]
    return {
        "nodes": {"head": head, "worker": worker},
        "resources": {name: kind["resources"] for name, kind in types.items()},
        "disks": [volume["Size"] for volume in ec2.describe_volumes()["Volumes"]],
        "rules": group["IpPermissions"],
        "policies": [policy["PolicyName"] for policy in policies],
        "hourly_price": hourly_price(json.loads(on_head.read_text()), workers=4),
    }


def be_refused(config, provider):
    """Run the head's real autoscaler against a shortage, and against a quota once the shortage is told."""
    # The autoscaler would SSH to a worker's invented address, so none may exist.
    provider.terminate_nodes(provider.non_terminated_nodes({TAG_RAY_NODE_KIND: "worker"}))
    [head] = provider.non_terminated_nodes({})
    config = json.loads(Path("on-head.json").read_text()) | {"file_mounts": {}, "cluster_synced_files": []}
    config |= {key: [] for key in config if key.endswith("_commands")}
    del config["head_node"]  # as `ray up` does
    Path("autoscaling.json").write_text(json.dumps(config))
    subnets = config["available_node_types"]["gpu"]["node_config"]["SubnetIds"]
    with refusing_ec2(subnets, os.environ["AWS_ENDPOINT_URL"]) as ec2, ending_new_children(ray.shutdown):
        ec2.codes = ["InsufficientInstanceCapacity", "Unsupported"]
        start = (
            "ray start --head --block --num-cpus=0 --include-dashboard=false --object-store-memory=80000000"
        )
        node = subprocess.Popen(
            [*start.split(), "--autoscaling-config=autoscaling.json"],
            env=os.environ | {"AWS_ENDPOINT_URL": ec2.url, "RAY_CLOUD_INSTANCE_ID": head},
            stdout=subprocess.PIPE,
            text=True,
        )
        assert any("Ray runtime started" in line for line in node.stdout)
        ray.init("127.0.0.1:6379", log_to_driver=False)
        ray.util.placement_group([{"GPU": 1}])
        watchdog, said = AutoscalerWatchdog(Placement([Node(8, 1)], RunSettings(wait_minutes=3), "auto")), ""
        try:
            while True:
                with console.capture() as capture:
                    watchdog.check()
                if "Ray keeps asking" in (said := said + capture.get()):
                    ec2.codes = ["VcpuLimitExceeded"]
                time.sleep(1)
        except FreqdiffError as error:
            return {"said": said, "error": str(error), "v2": is_autoscaler_v2()}


def terminate(config, provider):
    provider.terminate_nodes(provider.non_terminated_nodes({}))


if __name__ == "__main__":
    assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    with patch("time.sleep"):  # Ray waits 30 s for IAM to settle
        config = _bootstrap_config(yaml.safe_load(Path("cluster.yaml").read_text()))
    step = {"launch": launch, "be-refused": be_refused, "terminate": terminate}[sys.argv[1]]
    print(
        json.dumps(step(config, _get_node_provider(config["provider"], config["cluster_name"])), default=str)
    )
