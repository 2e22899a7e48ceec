"""Real Ray Tune, on one cluster with a GPU that exists only in Ray's books."""

import pytest
import ray

from freqdiff import FreqdiffError, InputError
from freqdiff.noise.serialization import parse_operator
from freqdiff.runtime.cluster import Node
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.pool import Pool
from freqdiff.settings.sections import RunSettings
from freqdiff.training.records import Run
from tests.stand_ins import Faulty


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with Pool(Placement([Node(2, gpus=1)], RunSettings()), False, tmp_path_factory.mktemp("ray")) as pool:
        pool.run(None, iter([]), print)  # starts Ray at this size
        yield pool


@pytest.fixture
def perform(pool, tmp_path):
    def perform(*faults, slots=1, spec="white"):
        pool.placement, seen = Placement([Node(slots, gpus=1)], RunSettings(trials_per_gpu=slots)), {}
        runs = (Run(f"run-{n}", "trial", fault, n, parse_operator(spec), n) for n, fault in enumerate(faults))
        pool.run(Faulty(tmp_path / "log"), runs, lambda report: seen.update({report.run.name: report.run}))
        return list(seen.values()), [line.split() for line in (tmp_path / "log").read_text().splitlines()]

    return perform


def test_actors_are_reused_and_an_error_ends_one_run_only(perform):
    runs, attempts = perform("", "", "error", "")
    assert [run.state for run in runs] == ["complete", "complete", "failed", "complete"]
    assert runs[2].error == "ValueError: no such luck"
    assert attempts[0][1] == attempts[1][1] == attempts[2][1] != attempts[3][1]
    assert {threads for *_, threads in attempts} == {"1"}


def test_operators_that_fail_do_not_end_a_search_while_white_noise_trains(perform):
    runs, _ = perform("error", "error", "error", "", spec="power_law:alpha=-1")
    assert [run.state for run in runs] == ["failed"] * 3 + ["complete"]


def test_a_run_that_kills_every_worker_is_given_up(perform):
    (run,), attempts = perform("killed")
    assert (run.state, len(attempts)) == ("failed", 3)
    assert "its worker died 3 times" in run.error


def test_out_of_gpu_memory_lowers_the_trials_a_gpu(perform, pool):
    runs, _ = perform("memory once", "", slots=2)
    assert [run.state for run in runs] == ["complete", "complete"]
    assert pool.placement.trials_per_gpu == 1


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (["memory"], "does not fit in GPU memory: lower train.batch"),
        (["disk", ""], "the disk is full"),
        (["error"] * 99, "3 runs in a row failed, the last with ValueError: no such luck"),
    ],
)
def test_hopeless_work_ends_with_the_cause(perform, faults, message):
    with pytest.raises(FreqdiffError, match=message):
        perform(*faults)


def test_a_ray_that_is_already_up_is_left_alone(perform, pool, tmp_path):
    perform("")
    with (
        pytest.raises(InputError, match=r"has called ray.init"),
        Pool(pool.placement, False, tmp_path) as second,
    ):
        second.run(None, iter([]), print)
    assert ray.is_initialized()
