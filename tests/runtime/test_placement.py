import pytest
from hypothesis import given
from hypothesis import strategies as st

from freqdiff import FreqdiffError, InputError
from freqdiff.runtime import autoscaler
from freqdiff.runtime.cluster import Node, cluster_address
from freqdiff.runtime.placement import Placement
from freqdiff.settings.sections import RunSettings

nodes = st.builds(Node, st.integers(4, 64), st.integers(0, 8))


@given(st.lists(nodes, min_size=1, max_size=4), st.none() | st.integers(1, 99), st.integers(1, 4))
def test_every_slot_fits_on_some_node(nodes, parallel, workers):
    try:
        placement = Placement.on(nodes, RunSettings(parallel=parallel, workers=workers))
    except InputError:
        assert 0 < sum(node.gpus for node in nodes) < workers
        return
    needs = placement.resources
    room = [
        min(node.cores // needs["CPU"], node.gpus // needs["GPU"] if "GPU" in needs else 99) for node in nodes
    ]
    assert 1 <= placement.slots * workers <= sum(room)


def test_several_trials_share_a_gpu_but_a_team_does_not():
    assert Placement.on([Node(16, 1)], RunSettings()).resources == {"CPU": 5, "GPU": 0.333}
    assert Placement.on([Node(16, 2)], RunSettings(workers=2)).resources == {"CPU": 8, "GPU": 1}


def test_threads_are_split_and_little_memory_means_few_trials():
    placement = Placement.on([Node(16, 0, 4 * 2**30)], RunSettings())
    assert (placement.slots, placement.threads) == (2, 8)


@pytest.mark.parametrize(
    ("nodes", "settings", "message"),
    [
        ([Node(4)], {"device": "cuda"}, "has no GPU and can get none"),
        ([Node(0)], {}, "offers no CPU"),
        ([Node(8), Node(4, 1), Node(4, 1)], {"workers": 4}, "needs a GPU each, but the cluster has 2"),
    ],
)
def test_what_can_never_be_met_is_refused(nodes, settings, message):
    with pytest.raises(InputError, match=message):
        Placement.on(nodes, RunSettings(**settings), "auto")


def test_only_a_real_head_or_ray_address_means_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    assert cluster_address() is None
    (tmp_path / "ray_bootstrap_config.yaml").write_text("head_node_type: head")
    assert cluster_address() == "auto"
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert cluster_address() == "127.0.0.1:6379"


@pytest.fixture
def watchdog_over(monkeypatch):
    """Gives a watchdog the statuses of a cluster with no worker, as Ray's own formatter writes them."""
    from ray.autoscaler._private import node_provider_availability_tracker as availability
    from ray.autoscaler._private.autoscaler import AutoscalerSummary
    from ray.autoscaler._private.util import LoadMetricsSummary, format_info_string

    def status(second, reason, starting):
        refusal = availability.UnavailableNodeInformation(reason, "no")
        record = availability.NodeAvailabilityRecord("gpu", False, second, refusal)
        summary = AutoscalerSummary(
            active_nodes={"head": 1},
            idle_nodes={},
            pending_nodes=[("worker", "gpu", "setting-up")] * starting,
            pending_launches={"gpu": 3},
            failed_nodes=[],
            node_availability_summary=availability.NodeAvailabilitySummary({"gpu": record}),
        )
        return format_info_string(LoadMetricsSummary({}, [], [], [], []), summary, verbose=True)

    def watchdog_over(*moments, wait_minutes=30):
        monkeypatch.setattr(autoscaler, "SECONDS_BETWEEN_CHECKS", 0)
        monkeypatch.setattr(autoscaler, "live_resources", lambda: [{"CPU": 8}])
        watchdog = autoscaler.AutoscalerWatchdog(
            Placement([Node(4, 1)], RunSettings(wait_minutes=wait_minutes), "auto")
        )
        for moment in moments:
            monkeypatch.setattr(autoscaler, "autoscaler_status", lambda moment=moment: status(*moment))
            watchdog.check()
        return watchdog

    return watchdog_over


def test_a_quota_that_refuses_every_worker_is_an_error(watchdog_over):
    with pytest.raises(FreqdiffError, match=r"refuses to start a worker.*VcpuLimitExceeded"):
        watchdog_over((1, "VcpuLimitExceeded", 0), (2, "VcpuLimitExceeded", 0))
    with pytest.raises(FreqdiffError, match="refuses to start a worker"):
        watchdog_over(*[(second, "LaunchFailed", 0) for second in range(11)])
    with pytest.raises(FreqdiffError, match="no worker came"):
        watchdog_over((1, "Other", 1), (1, "Other", 1), wait_minutes=1e-12)


def test_an_old_refusal_or_one_worker_on_its_way_is_worth_waiting_for(watchdog_over):
    assert watchdog_over(*[(1, "VcpuLimitExceeded", 0)] * 20).waiting_since
    assert watchdog_over(*[(second, "VcpuLimitExceeded", 1) for second in range(20)]).waiting_since
