"""cluster.yaml against Ray's schema and EC2's API model, offline."""

import tomllib

import pytest
from botocore.session import get_session
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config
from yaml import safe_load

from tests.support import ROOT


@pytest.fixture
def config():
    return safe_load((ROOT / "cluster.yaml").read_text())  # Ray's own reader


def test_ray_accepts_it_and_has_no_command_to_add(config):
    prepared = prepare_config(config)
    validate_config(prepared)
    assert {key for key in prepared if key.endswith("_commands")} <= config.keys()


def test_ec2_knows_every_field_of_every_node(config):
    request = get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for kind in config["available_node_types"].values():
        validate_parameters(kind["node_config"] | {"MinCount": 1, "MaxCount": 1}, request)
        assert kind["node_config"]["InstanceType"] in request.members["InstanceType"].enum


def test_it_ships_all_that_an_install_needs_and_nothing_large(config):
    shipped = set(config["file_mounts"].values())
    assert all((ROOT / name).exists() for name in shipped)
    assert shipped >= {"freqdiff", "search_spaces", "pyproject.toml", "README.md"}
    assert not shipped & {".", ".venv", ".git", "freqdiff-runs"}


def test_an_install_brings_what_ray_needs_for_aws():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(name.startswith("boto3") for name in dependencies)


def test_it_is_closed_and_costs_only_the_head_when_idle(config):
    assert config["auth_mode"] == "token"
    assert "security_group" not in config["provider"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert not any(kind["min_workers"] for kind in prepare_config(config)["available_node_types"].values())
    assert config["provider"]["cache_stopped_nodes"] is False
