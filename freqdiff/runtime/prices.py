"""What a cluster on AWS costs. The prices are a table, because the head's role may not ask AWS for them."""

from collections.abc import Mapping
from typing import Any

from freqdiff.terminal import counted

REGION = "us-west-2"
# These are US dollars an hour for Linux on demand, read in January 2027 from copies of AWS's price list.
LIST_PRICES = {
    "m6i.large": 0.096,
    "m6i.xlarge": 0.192,
    "m6i.2xlarge": 0.384,
    "m6i.4xlarge": 0.768,
    "m6i.8xlarge": 1.536,
    "g4dn.xlarge": 0.526,
    "g4dn.2xlarge": 0.752,
    "g4dn.4xlarge": 1.204,
    "g4dn.12xlarge": 3.912,
    "g5.xlarge": 1.006,
    "g5.2xlarge": 1.212,
    "g5.4xlarge": 1.624,
    "g5.12xlarge": 5.672,
    "g5.24xlarge": 8.144,
    "g6.xlarge": 0.8048,
    "g6.2xlarge": 0.9776,
    "g6.4xlarge": 1.3232,
    "g6.12xlarge": 4.6016,
    "g6.24xlarge": 6.6752,
    "g6e.xlarge": 1.861,
    "g6e.2xlarge": 2.24208,
    "g6e.4xlarge": 3.00424,
    "g6e.12xlarge": 10.49264,
    "g6e.24xlarge": 15.06559,
    "p4d.24xlarge": 21.95764,
    "p5.4xlarge": 6.88,
    "p5.48xlarge": 55.04,
}

Config = Mapping[str, Any]


def hourly_price(config: Config | None, workers: int) -> float | None:
    """Return the dollars an hour for the head and `workers` worker nodes, or None if a price is unknown.

    Spot instances count at their on-demand price, and workers of several types as the dearest allowed.
    """
    if not config or config["provider"]["type"] != "aws":
        return None
    types = _types_in_use(config, workers)
    if not all(map(_is_listed, types)):
        return None
    head, *others = types
    allowed = [_price(kind) for kind in others for _ in range(min(workers, kind.get("max_workers", workers)))]
    return _price(head) + sum(sorted(allowed, reverse=True)[:workers])


def price_text(config: Config | None, workers: int, seconds: float) -> str | None:
    """Describe the price of `seconds` on the head and `workers` worker nodes, or return None if unknown."""
    if not config or (hourly := hourly_price(config, workers)) is None:
        return None
    types = _types_in_use(config, workers)
    is_upper_bound = any(_market(kind) == "spot" for kind in types) or len(set(map(_price, types[1:]))) > 1
    nodes = f"the head and {counted(workers, 'worker')}" if workers else "the head"
    region = config["provider"]["region"]
    elsewhere = "" if region == REGION else f"; {region} may cost more"
    return (
        f"{'at most' if is_upper_bound else 'about'} ${max(hourly * seconds / 3600, 0.01):,.2f} "
        f"(${hourly:.2f} an hour for {nodes}, at {REGION}'s on-demand list prices{elsewhere})"
    )


def _types_in_use(config: Config, workers: int) -> list[Config]:
    """Return the head's node type, and then each type that one of the workers may have."""
    types = dict(config["available_node_types"])
    head = types.pop(config["head_node_type"])
    return [head, *(kind for kind in types.values() if workers and kind.get("max_workers", workers))]


def _is_listed(kind: Config) -> bool:
    # The only other market is a capacity block, which is paid for in advance at its own price.
    return kind["node_config"].get("InstanceType") in LIST_PRICES and _market(kind) in (None, "spot")


def _price(kind: Config) -> float:
    return LIST_PRICES[kind["node_config"]["InstanceType"]]


def _market(kind: Config) -> str | None:
    return kind["node_config"].get("InstanceMarketOptions", {}).get("MarketType")
