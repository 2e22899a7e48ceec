"""What `ray up`, the head's autoscaler and `ray down` ask of AWS, without their SSH. For moto only."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import boto3
import yaml
from ray.autoscaler._private.commands import _bootstrap_config
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE

from freqdiff.remote import aws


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
    }


def terminate(config, provider):
    provider.terminate_nodes(provider.non_terminated_nodes({}))


if __name__ == "__main__":
    assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    with patch("time.sleep"):  # Ray waits 30 s for IAM to settle
        config = _bootstrap_config(yaml.safe_load(Path("cluster.yaml").read_text()))
    step = {"launch": launch, "terminate": terminate}[sys.argv[1]]
    print(
        json.dumps(step(config, _get_node_provider(config["provider"], config["cluster_name"])), default=str)
    )
