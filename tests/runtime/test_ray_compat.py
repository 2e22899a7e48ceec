"""What freqdiff relies on inside Ray. A failure here means that `runtime/ray_compat.py` needs updating."""

import inspect
import re
from pkgutil import resolve_name

import pytest

from freqdiff.runtime.ray_compat import HEAD
from tests.support import ROOT

# Each name, with the parameters that we pass or the text that shows what we rely on.
INTERNALS = {
    "ray.train.v2._internal.callbacks.datasets:DatasetsCallback.before_init_train_context": ["workers"],
    "ray.train.v2._internal.execution.worker_group.worker:RayTrainWorker.init_train_context": [
        "dataset_shard_provider"
    ],
    "ray.train.v2._internal.callbacks.placement_group_callback:PlacementGroupCleanerCallback": [],
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer._initialize_and_run_controller": [],
    "ray.train.v2._internal.execution.scaling_policy:FixedScalingPolicy._maybe_send_resource_request": [],
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": [],
    "ray._private.ray_constants:DEBUG_AUTOSCALING_STATUS": [],
    "ray._private.services:start_ray_process": ["command", "process_type", "env_updates"],
    "ray.autoscaler._private.commands:debug_status": ["verbose", "address"],
    "ray.autoscaler._private.commands:_bootstrap_config": ["config"],
    "ray.autoscaler._private.command_runner:SSHOptions.to_ssh_options_list": ["timeout"],
    "ray.autoscaler._private.providers:_get_node_provider": ["provider_config", "cluster_name"],
    "ray.experimental.internal_kv:_internal_kv_get": ["key"],
}


@pytest.mark.parametrize(("name", "parameters"), INTERNALS.items())
def test_ray_still_has(name, parameters):
    found = resolve_name(name)
    taken = inspect.signature(found).parameters if parameters else []
    assert set(parameters) <= set(taken), f"Ray has changed {name}: update runtime/ray_compat.py"


def test_ray_still_names_its_head_and_its_dashboard_and_looks_for_a_cluster_file():
    assert resolve_name("ray._common.constants:HEAD_NODE_RESOURCE_NAME") == HEAD
    assert resolve_name("ray._private.ray_constants:PROCESS_TYPE_DASHBOARD") == "dashboard"
    reporter = inspect.getsource(resolve_name("ray.dashboard.modules.usage_stats.usage_stats_head"))
    assert "~/ray_bootstrap_config.yaml" in reporter, "Ray may probe the cloud metadata addresses again"


def test_no_other_module_reaches_into_ray_or_uses_a_mock():
    private = re.compile(r"ray[\w.]*\._(private|internal)|ray\.experimental|unittest")
    users = [path.name for path in ROOT.glob("freqdiff/**/*.py") if private.search(path.read_text())]
    assert users == ["ray_compat.py"]
