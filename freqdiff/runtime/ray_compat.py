"""Every use of Ray's internals. `tests/runtime/test_ray_compat.py` fails if Ray moves any of them.

Run as a program, it reads cluster configurations on stdin and prints the first live head, or null. The
separate process lets the caller time out a cloud provider and hide its output.
"""

import json
import re
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from freqdiff.system import patched

HEAD = "node:__internal_head__"  # Only a head has this resource, and Ray has no public name for it.

# Autoscaler v2 words a failed launch in the first way, and v1 in the second, with its braces unfilled.
_REFUSED_LAUNCH = re.compile(
    r"-- Failed to launch \d+ nodes of type \S+: (?:Node Launch Exception )?(.*)"
    r"|NodeLauncher\d*: Failed to launch \{\} node\(s\) of type \S+ ?(.*)"
)
_REFUSED_ZONE = re.compile(
    r"Attempt failed with An error occurred \((\S+)\) when calling .*?(?<!retries): (.*), retrying"
)


def home_without_cloud_probe(folder: Path) -> dict[str, str]:
    """Return variables that make `folder` a home with a cluster file, so Ray skips its cloud probe.

    Without that file, Ray queries the cloud metadata addresses to learn where it is running.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def kept_to_loopback(scratch: Path) -> Iterator[None]:
    """Keep a Ray started in this block on 127.0.0.1, in two ways that `ray.init` has no option for.

    Ray reads its loopback switch on import, which may already have happened, so the switch is patched. The
    dashboard process, and no other, is given a home that keeps it from probing the cloud.
    """
    from ray._private import ray_constants, services

    home, start = home_without_cloud_probe(scratch), services.start_ray_process

    def start_with_home(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
        if process_type == "dashboard":
            options["env_updates"] = (options.get("env_updates") or {}) | home
        return start(command, process_type, *arguments, **options)

    with (
        patched(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patched(services, "start_ray_process", start_with_home),
    ):
        yield


def autoscaler_status() -> str:
    """Return what `ray status -v` prints. No public call lists the starting nodes under both autoscalers."""
    import ray
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.autoscaler._private.commands import debug_status
    from ray.experimental.internal_kv import _internal_kv_get

    address = ray.get_runtime_context().gcs_address
    return debug_status(_internal_kv_get(DEBUG_AUTOSCALING_STATUS), b"", verbose=True, address=address)


def autoscaler_logs() -> tuple[Path, Path]:
    """Return the autoscaler's log and its stdout, which exist only on the head.

    Autoscaler v2 leaves the cloud's reason for a failed launch out of its status, and writes it only here.
    """
    import ray

    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "logs")
    return folder / "monitor.log", folder / "monitor.out"


def refused_launches(log: str) -> list[str]:
    """Return the reason for each failed launch in the autoscaler's log. On AWS it is `Code: message`."""
    return [re.sub(r"^\((\S+)\):", r"\1:", v2 or v1) for v2, v1 in _REFUSED_LAUNCH.findall(log)]


def refused_zones(stdout: str) -> list[str]:
    """Return the reasons in the autoscaler's stdout. A launch on AWS tries each zone, and logs the last."""
    return [f"{code}: {message}" for code, message in _REFUSED_ZONE.findall(stdout)]


def lean_trainer(loop: Any, **options: Any) -> Any:
    """Return Train's data-parallel trainer, without three helper actors that it would put on the head.

    - The cleaner of a killed job asks the dashboard when to end, so without a dashboard it never does.
    - The server of Ray datasets has nothing to serve, and a copy for each slot fills the head's memory.
    - The autoscaling coordinator asks for machines for minutes after a job is killed. The job's placement
      group asks for them too, and only while it exists.

    The trainer is `TorchTrainer`'s base class, which keeps torch out of the controllers.
    """
    from ray.train.v2._internal.callbacks import datasets, placement_group_callback
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    unwanted = datasets.DatasetsCallback, placement_group_callback.PlacementGroupCleanerCallback

    class NoDatasets(WorkerGroupCallback):
        def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
            return {"dataset_shard_provider": [None] * len(workers)}

    class NoRequests(FixedScalingPolicy):
        def after_controller_start(self, train_run_context: Any) -> None:
            pass

        def _maybe_send_resource_request(self) -> None:
            pass

    class Trainer(DataParallelTrainer):
        def _initialize_and_run_controller(self, **parts: Any) -> Any:
            kept = [callback for callback in parts["callbacks"] if not isinstance(callback, unwanted)]
            parts |= {"callbacks": [*kept, NoDatasets()], "scaling_policy": NoRequests(self.scaling_config)}
            return super()._initialize_and_run_controller(**parts)

    return Trainer(loop, **options)


def locate_head(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the head's login and SSH options, or None. Ray's public `get_head_node_ip` gives neither."""
    from ray.autoscaler._private.command_runner import SSHOptions
    from ray.autoscaler._private.commands import _bootstrap_config
    from ray.autoscaler._private.providers import _get_node_provider
    from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND

    name, place = config["cluster_name"], config["provider"]
    provider = _get_node_provider(place, name)
    if not (heads := provider.non_terminated_nodes({TAG_RAY_NODE_KIND: NODE_KIND_HEAD})):
        return None
    # This must follow the check: with no cluster, bootstrapping creates a key, a role and a security group.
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
        head = next(filter(None, map(locate_head, json.load(sys.stdin))), None)
    print(json.dumps(head))
