"""The watchdog, on what Ray's own AWS provider, launchers and status formatters write."""

import logging
from collections import Counter
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
from ray._private.ray_constants import LOGGER_FORMAT
from ray.autoscaler._private import node_launcher
from ray.autoscaler._private.autoscaler import AutoscalerSummary
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.aws.utils import resource_cache
from ray.autoscaler._private.event_summarizer import EventSummarizer
from ray.autoscaler._private.node_provider_availability_tracker import NodeProviderAvailabilityTracker
from ray.autoscaler._private.util import ConcurrentCounter, LoadMetricsSummary, format_info_string
from ray.autoscaler.v2 import schema
from ray.autoscaler.v2.instance_manager import node_provider
from ray.autoscaler.v2.utils import ClusterStatusFormatter

from freqdiff import FreqdiffError
from freqdiff.runtime import autoscaler
from freqdiff.runtime.cluster import Node
from freqdiff.runtime.placement import Placement
from freqdiff.settings.sections import RunSettings
from tests.cluster.refusing_ec2 import MESSAGES, refusing_ec2

SUBNETS = ["subnet-a", "subnet-b", "subnet-c"]  # Ray's five attempts end in the second
QUOTA, SHORTAGE = "VcpuLimitExceeded", "InsufficientInstanceCapacity"


class Cluster:
    """A head without a worker, whose autoscaler and clock move only when they are told to."""

    def __init__(self, version, ec2, provider, folder):
        self.version, self.ec2, self.provider = version, ec2, provider
        self.log, self.stdout = folder / "monitor.log", folder / "monitor.out"
        self.node_config = {"InstanceType": "g5.2xlarge", "ImageId": "ami-1", "SubnetIds": SUBNETS}
        self.nodes, self.starting, self.seconds = [{"CPU": 8}], 0, 0
        self.watchdog = autoscaler.AutoscalerWatchdog(Placement([Node(4, 1)], RunSettings(), "auto"))

    def check(self, after=5):
        self.seconds += after
        self.watchdog.check()

    def refuse(self, *codes, launches=2):
        self.ec2.codes = codes
        module = node_provider if self.version == 2 else node_launcher
        with self.log.open("a") as log, self.stdout.open("a") as stdout, redirect_stdout(stdout):
            module.logger.addHandler(handler := logging.StreamHandler(log))
            handler.setFormatter(logging.Formatter(LOGGER_FORMAT))
            for _ in range(launches):
                (self._launch_v2 if self.version == 2 else self._launch_v1)()
            module.logger.removeHandler(handler)

    def _launch_v1(self):
        launcher = node_launcher.NodeLauncher(
            self.provider, None, ConcurrentCounter(), EventSummarizer(), NodeProviderAvailabilityTracker()
        )
        kind = {"node_config": self.node_config, "resources": {}}
        launcher._launch_node(
            {"cluster_name": "c", "auth": {}, "available_node_types": {"gpu": kind}}, 4, "gpu"
        )

    def _launch_v2(self):
        config = SimpleNamespace(
            get_cloud_node_config=lambda _: self.node_config,
            get_node_resources=lambda _: {},
            get_node_labels=lambda _: {},
            get_config=lambda _, default: default,
        )
        reader = SimpleNamespace(get_cached_autoscaling_config=lambda: config)
        node_provider.NodeProviderAdapter(self.provider, reader)._launch_nodes_by_type("gpu", 4, "request")

    def status(self):
        if self.version == 2:
            node = schema.NodeInfo("g5.2xlarge", "gpu", "id", "", details="installing ray")
            launch = schema.LaunchRequest("g5.2xlarge", "gpu", 3, schema.LaunchRequest.Status.PENDING, 0)
            status = schema.ClusterStatus(
                pending_nodes=[node] * self.starting, pending_launches=[launch], stats=schema.Stats(0)
            )
            return ClusterStatusFormatter.format(status, verbose=True)
        summary = AutoscalerSummary(
            active_nodes=Counter(head=1),
            idle_nodes={},
            pending_nodes=[("worker", "gpu", "setting-up")] * self.starting,
            pending_launches={"gpu": 3},
            failed_nodes=[],
        )
        return format_info_string(LoadMetricsSummary({}, [], [], [], []), summary, verbose=True)


@pytest.fixture(scope="module")
def aws():
    with refusing_ec2(SUBNETS) as ec2, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", ec2.url)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
        place = {"region": "us-west-2", "cache_stopped_nodes": False, "aws_credentials": keys}
        yield ec2, AWSNodeProvider(place, "c")
    resource_cache.cache_clear()


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def cluster(request, aws, tmp_path, monkeypatch):
    cluster = Cluster(request.param, *aws, tmp_path)
    monkeypatch.setattr(autoscaler, "time", SimpleNamespace(monotonic=lambda: cluster.seconds))
    monkeypatch.setattr(autoscaler, "live_resources", lambda: cluster.nodes)
    monkeypatch.setattr(autoscaler, "autoscaler_status", cluster.status)
    monkeypatch.setattr(autoscaler, "autoscaler_logs", lambda: (cluster.log, cluster.stdout))
    return cluster


@pytest.mark.parametrize(
    ("codes", "remedy"),
    [
        ([QUOTA], "higher quota"),
        (["MaxSpotInstanceCountExceeded"], "higher quota"),
        ([QUOTA, "Unsupported"], "higher quota"),
        (["Unsupported"], "cluster file"),
        (["UnauthorizedOperation"], "cluster file"),
        (["InvalidAMIID.NotFound"], "cluster file"),
    ],
)
def test_a_permanent_refusal_ends_the_wait_in_the_clouds_words(cluster, codes, remedy):
    cluster.check()
    cluster.refuse(*codes)
    with pytest.raises(FreqdiffError, match=f"^the cloud refuses to start a worker.*{remedy}") as raised:
        cluster.check()
    assert f"({codes[0]}: {MESSAGES[codes[0]].rstrip('.')})" in str(raised.value)


@pytest.mark.parametrize("codes", [[SHORTAGE], ["UnfulfillableCapacity"], [SHORTAGE, "Unsupported"]])
def test_a_shortage_is_told_once_and_waited_out(cluster, codes, capsys):
    cluster.check()
    for _ in range(6):
        cluster.refuse(*codes)
        cluster.check(after=5 * 60)
    said = capsys.readouterr().err
    assert said.count(f"no free machine of this type ({codes[0]}: ") == 1
    with pytest.raises(
        FreqdiffError, match=f"^no worker came in 30 minutes .{codes[0]}.*try later"
    ) as raised:
        cluster.check()
    assert "quota" not in said + str(raised.value)


@pytest.mark.parametrize("code", ["RequestLimitExceeded", "InternalError"])
def test_throttling_or_an_unknown_reason_is_told_and_waited_out(cluster, code, capsys):
    cluster.check()
    cluster.refuse(code)
    cluster.check()
    assert f"did not start a worker ({code}: " in capsys.readouterr().err
    with pytest.raises(FreqdiffError, match=f"^no worker came.*{code}.*`ray monitor`"):
        cluster.check(after=30 * 60)


def test_a_quota_is_found_after_a_shortage_and_after_the_logs_are_rotated(cluster):
    cluster.check()
    cluster.refuse(SHORTAGE, launches=4)
    cluster.check()
    cluster.log.unlink()
    cluster.stdout.unlink()
    cluster.refuse(QUOTA)
    with pytest.raises(FreqdiffError, match=QUOTA):
        cluster.check()


def test_refusals_from_before_the_wait_are_ignored(cluster):
    cluster.refuse(QUOTA)
    cluster.check()
    cluster.check()
    with pytest.raises(FreqdiffError, match=r"^no worker came in 30 minutes: "):
        cluster.check(after=30 * 60)


def test_a_quota_that_lets_one_worker_start_is_no_error(cluster):
    cluster.check()
    cluster.refuse(QUOTA, launches=1)  # The status does not show the worker yet.
    cluster.check()
    cluster.starting = 1
    cluster.refuse(QUOTA)
    cluster.check()
    with pytest.raises(FreqdiffError, match=r"^no worker came in 30 minutes: "):
        cluster.check(after=30 * 60)


def test_a_quota_that_a_lost_worker_may_still_fill_is_waited_out(cluster):
    cluster.nodes.append({"CPU": 4, "GPU": 1})
    cluster.check()
    cluster.nodes.pop()
    cluster.check(after=60 * 60)
    cluster.refuse("MaxSpotInstanceCountExceeded")
    cluster.check()
    with pytest.raises(FreqdiffError, match=r"^no worker came.*MaxSpotInstanceCountExceeded"):
        cluster.check(after=30 * 60)


def test_a_driver_away_from_the_head_has_no_logs_and_still_does_not_wait_for_ever(cluster):
    cluster.check()
    with pytest.raises(FreqdiffError, match=r"^no worker came in 30 minutes: see `ray monitor`"):
        cluster.check(after=31 * 60)
