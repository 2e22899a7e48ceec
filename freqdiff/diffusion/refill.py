"""What the other frequencies say about an omitted band. `kept` holds half-plane ones and zeros."""

import torch
from torch import Tensor

from freqdiff.noise.grid import filtered

ROUNDS_A_STEP = 20
ROUNDS = 150
SMOOTHNESS = 0.01  # the weight of total variation against squared error
DUAL_STEP = 0.06  # the method converges below 1/16


def into_range(images: Tensor, kept: Tensor, start: Tensor | None) -> Tensor:
    """The image on [−1, 1] whose kept frequencies are nearest those of `images`: a sampler's clamp.

    Each sampler step starts from the last one's answer, so a few rounds are enough.
    """
    whole = images if start is None else start
    for _ in range(ROUNDS_A_STEP):
        whole = _with_known(whole, images, kept).clamp(-1, 1)
    return whole


def refill(images: Tensor, kept: Tensor, bounded: bool) -> Tensor:
    """`images` with the missing band that keeps them in range, if `bounded`, and their edges few.

    The range alone decides the band where most pixels lie on its ends, as in digits. In photographs it
    says little, and a model's errors can leave no image in range at all. So this minimises
    ½‖kept·(x − images)‖² + SMOOTHNESS·TV(x), by Condat's primal-dual method, and takes only the band from x.
    """
    x = ahead = images.clamp(-1, 1) if bounded else images
    dual = images.new_zeros(2, *images.shape)
    for _ in range(ROUNDS):
        dual += DUAL_STEP * torch.stack([ahead.roll(-1, axis) - ahead for axis in (-1, -2)])
        dual /= (dual.square().sum((0, 2), keepdim=True).sqrt() / SMOOTHNESS).clamp(min=1)
        divergence = dual[0] - dual[0].roll(1, -1) + dual[1] - dual[1].roll(1, -2)
        moved = _with_known(x, images, kept) + divergence
        moved = moved.clamp(-1, 1) if bounded else moved
        x, ahead = moved, 2 * moved - x
    return _with_known(x, images, kept)


def _with_known(x: Tensor, images: Tensor, kept: Tensor) -> Tensor:
    return x + filtered(images - x, kept)
