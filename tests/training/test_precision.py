import math

import pytest
import torch

from freqdiff import White
from freqdiff.training import precision
from freqdiff.training.precision import FIRST_SCALE, half_precision
from tests.training.trainers import compute_in, copy_of_state, gradient, losses, new_trainer


@pytest.fixture
def fp16(monkeypatch):
    compute_in(monkeypatch, torch.float16)


def trained_part(trainer):
    return {k: v for k, v in copy_of_state(trainer).items() if k.startswith(("network/", "optimizer"))}


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_card_without_bf16_takes_fp16(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert half_precision.__wrapped__(torch.device("cuda")) == expected


def test_scaling_keeps_gradients_that_fp16_would_round_to_zero(monkeypatch):
    def faint_gradient():
        trainer = new_trainer(White(gain=1e-6))
        trainer.step()
        return gradient(trainer)

    exact = faint_gradient()
    compute_in(monkeypatch, torch.float16)
    assert (faint_gradient() - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("where", ["backward", "one matrix", "forward"])
def test_an_overflow_skips_the_whole_step_and_is_not_divergence(fp16, optimizer, where):
    trainer = new_trainer(train__optimizer=optimizer)
    trainer.scaler.scale.fill_(1024)
    losses(trainer, 2)
    before, layer = trained_part(trainer), trainer.network.unet.conv_out
    hook = {
        "backward": lambda: layer.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 1e9,)),
        "one matrix": lambda: layer.weight.register_hook(lambda grad: grad * torch.inf),
        "forward": lambda: layer.register_forward_hook(lambda _, inputs, output: output + 1e5),
    }[where]()
    assert math.isfinite(trainer.step())
    torch.testing.assert_close(trained_part(trainer), before, rtol=0, atol=0)
    assert trainer.scaler.scale == 512
    hook.remove()
    trainer.step()
    assert all(weight.isfinite().all() for weight in trainer.weights)
    assert not torch.equal(layer.weight, before["network/unet.conv_out.weight"])


def test_an_overflow_at_every_scale_is_divergence(fp16):
    found = losses(new_trainer(White(gain=1e30)), int(math.log2(FIRST_SCALE)) + 1)
    assert math.isnan(found[-1])


def test_the_scale_grows_and_resumes_from_a_checkpoint(fp16, monkeypatch):
    monkeypatch.setattr(precision, "STEPS_BEFORE_GROWTH", 3)
    whole, resumed = new_trainer(), new_trainer()
    whole.scaler.scale.fill_(64)
    losses(whole, 2)
    resumed.restore(copy_of_state(whole))
    assert losses(resumed, 2) == losses(whole, 2)
    assert resumed.scaler.scale == 128
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0)


def test_a_checkpoint_moves_between_cards_with_and_without_bf16(monkeypatch):
    losses(unscaled := new_trainer(), 2)
    compute_in(monkeypatch, torch.float16)
    (scaled := new_trainer()).restore(copy_of_state(unscaled))
    scaled.step()
    unscaled.restore(copy_of_state(scaled))
    assert (unscaled.steps_done, scaled.scaler.scale <= FIRST_SCALE) == (3, True)
