import pytest
from hypothesis import given
from hypothesis import strategies as st

from freqdiff import InputError
from freqdiff.runtime.cluster import Node, cluster_address
from freqdiff.runtime.placement import Placement, this_machine
from freqdiff.settings.sections import RunSettings
from tests.support import refusal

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
    assert Placement.on([Node(16, 1)], RunSettings()).resources == {"CPU": 4, "GPU": 0.25}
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


def test_a_few_runs_get_enough_slots_to_reach_every_card():
    placement = Placement.on([Node(32, 4)], RunSettings())
    assert [placement.slots_for(runs) for runs in (1, 3, 6)] == [4, 12, 16]
    assert [placement.sharing(runs) for runs in (1, 4, 6, 99)] == [1, 1, 2, 4]


def test_a_card_that_torch_cannot_use_is_refused_unless_the_cpu_is_chosen(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("freqdiff.training.card.card_problem", lambda: "the driver is too old.")
    search = "search", "--dataset", "mnist-5k", "--family", "white", "--home", tmp_path
    assert "the driver is too old. To do without the GPU" in refusal(capsys, *search)
    assert this_machine("cpu").cores
