"""Whether this process is on a cluster's head. Asking loads no Ray and contacts nothing."""

import os
from pathlib import Path
from typing import Any


def head_config() -> dict[str, Any] | None:
    """The cluster file that `ray up` leaves in the head's home, with each node type's resources filled in."""
    path = Path("~/ray_bootstrap_config.yaml").expanduser()
    if not path.is_file():
        return None
    from ruamel.yaml import YAML

    config = YAML(typ="safe").load(path)
    return config if isinstance(config, dict) and "head_node_type" in config else None


def on_head() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ or head_config() is not None
