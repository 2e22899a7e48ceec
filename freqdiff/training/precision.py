"""Mixed precision: bf16 on a card that has it, and fp16 with loss scaling on one that does not."""

from functools import cache

import torch
from torch import Tensor, nn

FIRST_SCALE, LEAST_SCALE = 2.0**16, 1.0
STEPS_BEFORE_GROWTH = 2000


@cache
def half_precision(device: torch.device) -> torch.dtype | None:
    """Return the type in which a network computes on `device`, or None if it stays in float32."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def mixed_precision(device: torch.device) -> torch.autocast:
    half = half_precision(device)
    return torch.autocast(device.type, half or torch.bfloat16, enabled=half is not None)


class LossScaler(nn.Module):
    """Dynamic loss scaling (Micikevicius et al., 2018), with all of its state on the device.

    torch's GradScaler decides for each optimiser alone. Gradients here are clipped together, so an overflow
    in Muon's would reach Adam's after they had passed its check.
    """

    scale: Tensor
    good_steps: Tensor
    last_loss: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("scale", torch.full((), FIRST_SCALE, device=device))
        self.register_buffer("good_steps", torch.zeros((), device=device))
        self.register_buffer("last_loss", torch.zeros((), device=device))

    @staticmethod
    def needed_on(device: torch.device) -> bool:
        return half_precision(device) == torch.float16

    def unscale(self, weights: list[nn.Parameter]) -> None:
        torch._foreach_mul_([w.grad for w in weights if w.grad is not None], self.scale.reciprocal())

    def update(self, overflowed: Tensor, loss: Tensor) -> Tensor:
        """Adapt the scale, and return the loss to report, which is finite unless training has diverged.

        A skipped step leaves the weights whole. Only an overflow at the least scale counts as divergence.
        """
        diverged = overflowed & (self.scale <= LEAST_SCALE)
        self.good_steps.add_(1).masked_fill_(overflowed, 0)
        grows = self.good_steps >= STEPS_BEFORE_GROWTH
        self.good_steps.masked_fill_(grows, 0)
        self.scale.mul_(1 + grows.float() - overflowed.float() / 2).clamp_(min=LEAST_SCALE)
        self.last_loss.copy_(torch.where(loss.isfinite(), loss, self.last_loss))
        return self.last_loss.masked_fill(diverged, torch.nan)
