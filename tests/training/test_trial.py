from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from freqdiff import PowerLaw, TimeVarying, White
from freqdiff.commands.prepared import Prepared
from freqdiff.data.spectrum import Spectrum
from freqdiff.runtime.cluster import Node
from freqdiff.runtime.placement import Placement
from freqdiff.training.checkpoints import Checkpoints
from freqdiff.training.model import new_process
from freqdiff.training.muon import orthogonalise
from freqdiff.training.protocol import Protocol
from freqdiff.training.records import Run
from freqdiff.training.trainer import Trainer
from freqdiff.training.trial import Trial
from tests.support import tiny_settings

RUN = Run("trial-001", "trial", "power_law", 1, PowerLaw(-0.5), seed=7)
CPU = torch.device("cpu")


@pytest.fixture
def task(digits, inception_weights, tmp_path):
    def task(**changes):
        protocol = Protocol(digits, tiny_settings(**changes), "cpu")
        return Prepared(protocol, lambda: inception_weights).task(
            "validation", Checkpoints(str(tmp_path)), Placement([Node(1)], protocol.settings.run)
        )

    return task


@pytest.fixture
def trainer(digits):
    def trainer(operator, device=CPU, **changes):
        settings = tiny_settings(**changes)
        process = new_process(settings, operator, Spectrum.of(digits, settings.band))
        return Trainer(digits.train, process, settings, 0, device)

    return trainer


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("stop", [4, 6])  # between scores, and just before one
def test_resumed_training_equals_uninterrupted_bit_for_bit(task, optimizer, stop):
    whole = Trial(task(train__optimizer=optimizer), RUN)
    *_, expected = whole

    saving = task(train__optimizer=optimizer, run__checkpoint_seconds=0)
    next(report for report in saving.trial(RUN) if report.run.step == stop)
    resumed = Trial(saving, RUN)
    first, *_, found = resumed

    assert first.run.step >= stop
    assert found.run.curves.pop("resumed_at_step") == [(stop, stop)]
    assert {name: list(map(tuple, curve)) for name, curve in found.run.curves.items()} == expected.run.curves
    assert found.samples_png == expected.samples_png
    torch.testing.assert_close(resumed.trainer.state(), whole.trainer.state(), rtol=0, atol=0)


def test_a_trial_reports_curves_and_depends_on_its_seed(task):
    *earlier, last = task().trial(RUN)
    *_, other = task().trial(replace(RUN, seed=8))
    assert {report.run.state for report in earlier} == {"running"}
    assert [step for step, _ in last.run.curves["fid"]] == [6, 12]
    assert 0 < last.run.final("worst_final_snr") < 1
    assert last.run.final("fid") != other.run.final("fid")


def test_divergence_is_an_ending_and_not_an_error(task):
    *_, last = task().trial(replace(RUN, operator=White(gain=1e30)))
    assert (last.run.state, last.run.final("fid")) == ("diverged", None)
    assert "not finite" in last.run.error


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_training_learns_and_the_average_follows(trainer, optimizer):
    wrapped = trainer(
        White(), train__steps=80, train__batch=8, train__optimizer=optimizer, train__as_sampled=False
    )
    losses = [float(wrapped.step()) for _ in range(80)]
    assert losses[0] == pytest.approx(1, abs=0.1)
    assert sum(losses[-10:]) / 10 < 0.35
    pairs = list(zip(wrapped.weights, wrapped.ema_weights, strict=True))
    assert 0 < max(float((weight.detach() - averaged).abs().max()) for weight, averaged in pairs) < 0.05


@pytest.mark.parametrize(
    "changes",
    [{}, {"recipe": "spectral", "band__corrupt": "0.5:0.6", "band__omit": "0.5:0.6", "train__flip": True}],
)
def test_a_step_reads_nothing_back_from_the_device(trainer, changes):
    seen = set()

    class PhaseProgress(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    wrapped = trainer(TimeVarying(-1, 0), train__optimizer="adam", **changes)
    wrapped.step()
    with PhaseProgress():
        wrapped.step()
    assert {"_fused_adam_", "_foreach_lerp_"} <= seen
    assert not seen & {"_local_scalar_dense", "nonzero", "is_nonzero", "equal"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_compiled_gpu_step_follows_the_eager_one_without_a_sync(trainer):
    fast, eager = (trainer(PowerLaw(-1), torch.device("cuda"), run__compile=on) for on in (True, False))
    for _ in range(5):
        assert float(fast.step()) == pytest.approx(float(eager.step()), rel=0.05)
    torch.cuda.set_sync_debug_mode("error")
    try:
        fast.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_an_epoch_shows_each_image_once_and_the_next_has_another_order(trainer, digits):
    wrapped, count = trainer(White(), train__batch=len(digits.train) // 4), len(digits.train)
    shown = []
    for wrapped.steps_done in range(8):
        shown += wrapped._choose_images().tolist()
    assert sorted(shown[:count]) == sorted(shown[count:]) == list(range(count))
    assert shown[:count] != shown[count:]


def test_muon_levels_singular_values_as_five_newton_schulz_steps_do():
    torch.manual_seed(0)
    stacks = [torch.randn(3, *shape) * 100 for shape in [(8, 40), (40, 8), (8, 72), (1, 9), (16, 64)]]
    low_rank, zero = torch.randn(2, 16, 2) @ torch.randn(2, 2, 50), torch.zeros(1, 8, 8)
    results = orthogonalise([*stacks, low_rank, zero])
    for stack, result in zip([*stacks, low_rank, zero], results, strict=True):
        x = stack.double() / (stack.norm(dim=(1, 2), keepdim=True) + 1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        torch.testing.assert_close(result, x.float(), atol=5e-3, rtol=0)
    for values in map(torch.linalg.svdvals, results[: len(stacks)]):
        assert 0.6 < values.min() <= values.max() < 1.25
