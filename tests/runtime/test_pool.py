"""Real Ray Tune and Ray Train, on one machine whose two GPUs exist only in Ray's books."""

import re

import psutil
import pytest
import ray

from freqdiff import FreqdiffError, InputError
from freqdiff.noise.serialization import parse_operator
from freqdiff.runtime.cluster import Node
from freqdiff.runtime.placement import Placement
from freqdiff.runtime.pool import Pool, RayPool
from freqdiff.settings.sections import RunSettings
from freqdiff.training.records import Run
from tests.servers import wait_until
from tests.stand_ins import Faulty

ONE_CORE = Placement([Node(1)], RunSettings())


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    machine = Placement([Node(4, gpus=2)], RunSettings())
    with RayPool(machine, 1, tmp_path_factory.mktemp("ray") / "log") as pool:
        pool.expect(0)  # starts Ray at this size
        yield pool


@pytest.fixture
def perform(tmp_path):
    def perform(pool, *faults, placement=ONE_CORE, spec="white", searching=False):
        pool.placement, seen = placement, {}
        numbered = enumerate(faults, start=0 if spec == "white" else 1)  # Trial 0 is the baseline's.
        runs = (Run(f"run-{n}", "trial", fault, n, parse_operator(spec), n) for n, fault in numbered)
        pool.run(
            lambda placed: Faulty(tmp_path / "log", placed.settings),
            runs,
            lambda report: seen.update({report.run.name: report.run}),
            at_once=min(2, len(faults)),
            searching=searching,
        )
        return list(seen.values()), [line.split() for line in (tmp_path / "log").read_text().splitlines()]

    return perform


def test_one_train_worker_runs_every_trial_of_every_phase_and_outlives_an_error(perform, pool):
    runs, _ = perform(pool, "", "", "error", "", searching=True)
    assert [run.state for run in runs] == ["complete", "complete", "failed", "complete"]
    assert runs[2].error == "ValueError: no such luck"
    _, attempts = perform(pool, "")
    assert len(attempts) == 5
    assert len({process for _, process, *_ in attempts}) == 1
    assert {in_train for *_, in_train in attempts} == {"True"}
    titles = {"".join(p.info["cmdline"] or "").split(".")[0] for p in psutil.process_iter(["cmdline"])}
    assert {"ray::TrainController", "ray::RayTrainWorker"} <= titles
    assert not [title for title in titles if re.search("Cleaner|DatasetManager|Coordinator", title)]


def test_operators_that_fail_do_not_end_a_search_while_white_noise_trains(perform, pool):
    runs, _ = perform(pool, "error", "error", "error", "", spec="power_law:alpha=-1", searching=True)
    assert [run.state for run in runs] == ["failed"] * 3 + ["complete"]


@pytest.mark.parametrize(
    ("faults", "searching", "message"),
    [
        (["large"], False, "does not fit in GPU memory: use smaller images"),
        (["disk", ""], True, "the disk is full"),
        (["error"] * 99, False, "3 runs in a row failed, the last with ValueError: no such luck"),
    ],
)
def test_hopeless_work_ends_with_the_cause(perform, pool, faults, searching, message):
    with pytest.raises(FreqdiffError, match=message):
        perform(pool, *faults, searching=searching)


def test_a_failing_compiler_is_done_without(perform, pool, capsys):
    runs, _ = perform(pool, *["compiler"] * 3, searching=True)
    assert [run.state for run in runs] == ["complete"] * 3
    assert capsys.readouterr().err.count("Going on without the compiler") == 1


def test_a_run_that_kills_every_worker_is_given_up(perform, pool):
    (run,), attempts = perform(pool, "killed")
    assert (run.state, len(attempts)) == ("failed", 3)
    assert "its worker died 3 times" in run.error


def test_trials_are_spread_over_cards_that_ray_would_fill_one_by_one(perform, pool):
    def wait_longer(_):
        from freqdiff.runtime import dispatcher

        # On a busy machine, workers can take longer to start than a trial would wait for their card.
        dispatcher.SECONDS_TO_WAIT_FOR_A_FREE_CARD = 300

    ray.get(pool.dispatcher.__ray_call__.remote(wait_longer))
    _, attempts = perform(
        pool, "meet", "meet", placement=Placement([Node(4, 2)], RunSettings(trials_per_gpu=2))
    )
    assert sorted(card for _, _, card, _ in attempts) == ["0", "1"]


def test_out_of_gpu_memory_lowers_the_trials_a_gpu(perform, pool):
    runs, _ = perform(
        pool, "memory once", "", placement=Placement([Node(2, 1)], RunSettings(trials_per_gpu=2))
    )
    assert [run.state for run in runs] == ["complete", "complete"]
    assert pool.placement.trials_per_gpu == 1


def test_a_trial_that_does_not_fit_alone_accumulates_gradients(perform, tmp_path):
    pool = Pool(ONE_CORE, 16, tmp_path / "ray.log")
    (run,), attempts = perform(pool, "large")
    assert (run.state, len(attempts), pool.placement.settings.micro_batches) == ("complete", 3, 4)


def test_a_ray_that_is_already_up_is_left_alone_or_left_as_it_was(perform, pool, tmp_path):
    with (
        pytest.raises(InputError, match=r"has called ray.init"),
        RayPool(ONE_CORE, 1, tmp_path / "a") as second,
    ):
        second.expect(1)
    pool.placement = Placement([Node(3)], RunSettings(parallel=1))
    pool.expect(0)  # This ends the module's workers.
    wait_until(lambda: ray.available_resources().get("CPU") == 4)

    joined = Placement([Node(1)], RunSettings(), ray.get_runtime_context().gcs_address)
    with RayPool(joined, 1, tmp_path / "b") as guest:
        perform(guest, "", placement=joined)
        assert ray.available_resources()["CPU"] == 3
    wait_until(lambda: ray.available_resources().get("CPU") == 4, seconds=30)
