"""cluster.yaml's AWS path against moto, in a network of only loopback.

It stops once nodes exist: moto invents their addresses, and `ray up` would go on to SSH to them.
"""

import json

import pytest

from tests.cluster.hosts import laptop_with_checkout

MOTO = "http://127.0.0.1:9000"
DRY_SEARCH = ["python", "jobs/search.py", "--dataset", "wikiart", "--family", "power_law", "--dry-run"]


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    with laptop_with_checkout(tmp_path_factory.mktemp("aws")) as laptop:
        laptop.environment |= {
            "AWS_ENDPOINT_URL": MOTO,
            "AWS_ACCESS_KEY_ID": "a",
            "AWS_SECRET_ACCESS_KEY": "b",
        }
        laptop.moto = laptop.start("moto_server", "--port", "9000", MOTO_IAM_LOAD_MANAGED_POLICIES="true")
        laptop.run(
            "curl", "-s", "--retry", "60", "--retry-delay", "1", "--retry-connrefused", f"{MOTO}/moto-api/"
        )
        yield laptop


@pytest.fixture(scope="module")
def account(laptop):
    """Before the launch, a search asks AWS nothing."""
    requests = laptop.moto.err.read_text()
    assert "this machine" in laptop.run(*DRY_SEARCH)[1]
    assert laptop.moto.err.read_text() == requests
    return json.loads(step(laptop, "launch"))


def step(laptop, name, **environment):
    return laptop.run("python", "-m", "aws_steps", name, **environment)[0].splitlines()[-1]


def found_login(laptop):
    code = (
        "from freqdiff.remote.connection import *; head = find_head(); print(head.login, *head.ssh_options)"
    )
    return laptop.run("python", "-c", code)[0]


def test_the_nodes_are_as_the_manual_says(account):
    head, worker = account["nodes"]["head"], account["nodes"]["worker"]
    assert (head["InstanceType"], worker["InstanceType"]) == ("m6i.2xlarge", "g5.2xlarge")
    assert account["resources"]["head"] == {"CPU": 0}
    assert account["resources"]["gpu"].items() >= {"CPU": 8, "GPU": 1}.items()
    assert sorted(account["disks"]) == [150, 300]
    assert account["hourly_price"] == pytest.approx(5.232)


def test_the_head_needs_no_more_than_the_role_that_ray_makes(account):
    assert sorted(account["policies"]) == ["AmazonEC2FullAccess", "AmazonS3FullAccess"]
    assert "IamInstanceProfile" in account["nodes"]["head"]
    assert "IamInstanceProfile" not in account["nodes"]["worker"]  # which would take iam:PassRole
    assert account["nodes"]["worker"]["ImageId"] == account["nodes"]["head"]["ImageId"]
    assert account["nodes"]["worker"]["ImageId"].startswith("ami-")  # a name would take ssm:GetParameters


def test_only_ssh_is_open_to_the_outside(account):
    outside = [rule for rule in account["rules"] if rule["IpRanges"] or rule["Ipv6Ranges"]]
    assert [(rule["FromPort"], rule["ToPort"]) for rule in outside] == [(22, 22)]


@pytest.mark.parametrize("v2", [True, False], ids=["v2", "v1"])
def test_a_shortage_is_waited_out_and_a_quota_ends_the_wait(laptop, account, v2):
    switches = {"RAY_enable_autoscaler_v2": str(int(v2)), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    switches |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "for-this-test"}
    wait = json.loads(step(laptop, "be-refused", **switches))
    assert wait["v2"] == v2
    assert wait["said"].count("no free machine of this type (InsufficientInstanceCapacity: We currently") == 1
    assert wait["error"].startswith("the cloud refuses to start a worker (VcpuLimitExceeded: You have")


def test_the_head_is_found_even_after_a_restart_and_not_after_its_end(laptop, account):
    login = f"ubuntu@{account['nodes']['head']['PublicIpAddress']} -i /tmp/home/.ssh/freqdiff.pem"
    assert found_login(laptop).startswith(login)
    for cache in laptop.disk.glob("ray-config-*"):
        cache.unlink()
    assert found_login(laptop).startswith(login)

    _, err = laptop.run(*DRY_SEARCH, AWS_ENDPOINT_URL="http://127.0.0.1:9", status=1)
    assert err.count("\n") == 1
    assert "--local" in err

    step(laptop, "terminate")
    assert "is down" in laptop.run(*DRY_SEARCH)[1]
    requests = laptop.moto.err.read_text()
    assert "this machine" in laptop.run(*DRY_SEARCH)[1]
    assert laptop.moto.err.read_text() == requests
