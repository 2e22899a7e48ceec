import torch
from torch import nn
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend

from freqdiff import PowerLaw, TimeVarying, White
from freqdiff.diffusion import batches
from freqdiff.training.compilation import NetworkCall
from tests.training.trainers import compile_with, gradient, losses, new_trainer


def test_trials_operators_rates_and_ragged_parts_share_one_compilation(monkeypatch):
    compile_with(monkeypatch, counter := CompileCounterWithBackend("aot_eager"))
    for operator, lr in (White(), 0.01), (PowerLaw(-1), 0.003), (TimeVarying(-1, 0.5), 0.001):
        changes = {"train__lr": lr, "train__batch": 5, "run__micro_batches": 2}
        compiled, eager = (new_trainer(operator, run__compile=on, **changes) for on in (True, False))
        torch.testing.assert_close(losses(compiled, 3), losses(eager, 3), rtol=1e-4, atol=0)
        torch.testing.assert_close(gradient(compiled), gradient(eager), rtol=0, atol=1e-4)
    assert counter.frame_count == 1


def test_the_sampler_compiles_once_and_not_for_a_few_samples(monkeypatch):
    compile_with(monkeypatch, counter := CompileCounter())
    monkeypatch.setitem(batches.PIXELS_A_BATCH, "cpu", 4 * 8 * 8)
    list(new_trainer(recipe="spectral").ema.batches(3, 0, 2))
    assert counter.frame_count == 0
    for operator, count in (White(), 9), (PowerLaw(-1), 6):
        compiled, eager = (new_trainer(operator, recipe="spectral", run__compile=on) for on in (True, False))
        losses(eager, 3)
        compiled.restore(eager.state())
        drawn = [torch.cat(list(trainer.ema.batches(count, 0, 3))) for trainer in (compiled, eager)]
        torch.testing.assert_close(*drawn, rtol=0, atol=1e-4)
    assert counter.frame_count == 1


def test_a_worker_may_meet_more_shapes_than_dynamo_allows_by_default(monkeypatch):
    compile_with(monkeypatch, counter := CompileCounter())
    network = nn.Bilinear(1, 1, 1)
    for size in range(1, 11):
        NetworkCall(network, size)(torch.ones(size, 1), torch.ones(size, 1))
    assert counter.frame_count == 10
