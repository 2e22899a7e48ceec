"""Whether images hold the right amount of power at each spatial frequency."""

import numpy as np
import torch

from freqdiff.metrics.features import Images, float_batches
from freqdiff.noise.grid import radial_profile

# Rounding to 8 bits adds this much power at every frequency, so less than this is not a difference.
ROUNDING_POWER = 1 / 12


def radial_spectrum(images: Images, device: torch.device) -> np.ndarray:
    """Mean power, in squared grey levels, in each ring of frequencies but the zero frequency."""
    total = torch.zeros(images.shape[2:], dtype=torch.float64, device=device)
    for pixels in float_batches(images, device):
        total += torch.fft.fft2(pixels.double(), norm="ortho").abs().square().mean(dim=1).sum(dim=0)
    radii, power = radial_profile(total.cpu() / len(images))
    return power[radii > 0].numpy()


def spectrum_error(real: np.ndarray, fake: np.ndarray) -> float:
    """The root mean square, over rings, of the ratio of two radial spectra in decibels."""
    decibels = 10 * np.log10((fake + ROUNDING_POWER) / (real + ROUNDING_POWER))
    return float(np.sqrt(np.mean(decibels**2)))
