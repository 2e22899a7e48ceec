"""The `ddpm` recipe: a network predicts the shaped ε under plain MSE."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import mse_loss

Predictor = Callable[[Tensor, Tensor], Tensor]  # (x_t, t) to ε


def diffuse(images: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """Eq. 4 in closed form, with one ᾱ an image."""
    alpha_bar = alpha_bar.view(-1, 1, 1, 1)
    return alpha_bar.sqrt() * images + (1 - alpha_bar).sqrt() * noise


def loss(predict: Predictor, images: Tensor, noise: Tensor, t: Tensor, alpha_bar: Tensor) -> Tensor:
    """Eq. 3."""
    return mse_loss(predict(diffuse(images, noise, alpha_bar[t]), t).float(), noise)


def estimate_clean(predict: Predictor, x: Tensor, t: Tensor, sigma: float) -> Tensor:
    """x̂_0 from x = x_0 + σ·ε."""
    return x - sigma * predict(x / (1 + sigma**2) ** 0.5, t).to(x.dtype)
