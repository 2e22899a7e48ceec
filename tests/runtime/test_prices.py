import subprocess
import sys

import pytest
from botocore.session import get_session
from ray.autoscaler._private.util import prepare_config
from yaml import safe_load

from freqdiff.runtime.prices import LIST_PRICES, hourly_price, price_text
from tests.support import ROOT


@pytest.fixture
def config():
    return prepare_config(safe_load((ROOT / "cluster.yaml").read_text()))


def worker(config):
    return config["available_node_types"]["gpu"]["node_config"]


def test_the_shipped_cluster_costs_what_the_manual_says(config):
    assert [hourly_price(config, workers) for workers in (0, 1, 4)] == pytest.approx([0.384, 1.596, 5.232])
    text = price_text(config, 4, 1800)
    assert (
        text == "about $2.62 ($5.23 an hour for the head and 4 workers, at us-west-2's on-demand list prices)"
    )
    assert text in (ROOT / "docs/how-to/cluster.md").read_text()
    assert price_text(config, 0, 1).startswith("about $0.01 ($0.38 an hour for the head, ")


def test_spot_is_at_most_the_list_price(config):
    worker(config)["InstanceMarketOptions"] = {"MarketType": "spot"}
    assert price_text(config, 4, 3600).startswith("at most $5.23 ")
    assert price_text(config, 0, 3600).startswith("about $0.38 ")


def test_several_worker_types_count_as_the_dearest_that_the_file_allows(config):
    types = config["available_node_types"]
    types["large"] = {"node_config": {"InstanceType": "p5.4xlarge"}, "max_workers": 1}
    types["unused"] = {"node_config": {"InstanceType": "x9.huge"}, "max_workers": 0}
    assert hourly_price(config, 3) == pytest.approx(0.384 + 6.88 + 2 * 1.212)
    assert price_text(config, 3, 60).startswith("at most ")


def test_another_region_is_told_whose_prices_these_are(config):
    config["provider"]["region"] = "eu-west-1"
    assert price_text(config, 1, 60).endswith("us-west-2's on-demand list prices; eu-west-1 may cost more)")


@pytest.mark.parametrize(
    "change",
    [
        lambda config: worker(config).update(InstanceType="x9.huge"),
        lambda config: worker(config).pop("InstanceType"),  # a launch template holds it
        lambda config: worker(config).update(InstanceMarketOptions={"MarketType": "capacity-block"}),
        lambda config: config["available_node_types"]["head"]["node_config"].update(InstanceType="x9.huge"),
        lambda config: config["provider"].update(type="gcp"),
    ],
)
def test_an_unknown_price_gives_no_figure(config, change):
    change(config)
    assert (hourly_price(config, 1), price_text(config, 1, 60)) == (None, None)


def test_away_from_a_head_there_is_no_figure():
    assert (hourly_price(None, 1), price_text(None, 1, 60)) == (None, None)


def test_ec2_knows_every_listed_type():
    assert set(LIST_PRICES) <= set(get_session().get_service_model("ec2").shape_for("InstanceType").enum)


def test_it_loads_neither_ray_nor_boto():
    code = "import sys, freqdiff.runtime.prices; print({'ray', 'boto3', 'botocore'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
