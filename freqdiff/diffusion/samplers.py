"""Samplers for x = x_0 + σ(f, t)·z, written on Fourier coefficients, where shaped noise is diagonal.

`levels[i]` holds σ(f) at step i. `denoise(x, i)` gives the coefficients of x̂_0, and `noise()` those of
fresh white noise. Every sampler calls `denoise` once per level and returns the last x̂_0.
"""

from collections.abc import Callable

from torch import Tensor

Denoise = Callable[[Tensor, int], Tensor]
Noise = Callable[[], Tensor]


def ddpm(denoise: Denoise, x: Tensor, levels: Tensor, noise: Noise) -> Tensor:
    """Sample ancestrally at any stride. Unlike Eq. 2's white noise, the posterior noise here is shaped."""
    for i in range(len(levels) - 1):
        kept = (levels[i + 1] / levels[i]) ** 2
        x = _towards(denoise(x, i), x, kept) + levels[i + 1] * (1 - kept).sqrt() * noise()
    return denoise(x, len(levels) - 1)


def ddim(denoise: Denoise, x: Tensor, levels: Tensor, noise: Noise) -> Tensor:
    """DDIM (Song et al., 2021), with η = 0."""
    for i in range(len(levels) - 1):
        x = _towards(denoise(x, i), x, levels[i + 1] / levels[i])
    return denoise(x, len(levels) - 1)


def dpm_solver(denoise: Denoise, x: Tensor, levels: Tensor, noise: Noise) -> Tensor:
    """DPM-Solver++ 2M (Lu et al., 2022): DDIM towards x̂_0 extrapolated to the middle of the step."""
    return ddim(_extrapolating(denoise, levels), x, levels, noise)


def sde_dpm_solver(denoise: Denoise, x: Tensor, levels: Tensor, noise: Noise) -> Tensor:
    """DPM-Solver++ 2M with ancestral steps, whose fresh noise washes out a weak network's errors."""
    return ddpm(_extrapolating(denoise, levels), x, levels, noise)


def _extrapolating(denoise: Denoise, levels: Tensor) -> Denoise:
    """Wrap `denoise` to extrapolate half a step from its last two outputs, except at the end levels."""
    step_sizes = (levels[:-1] / levels[1:]).log()
    latest: Tensor | None = None

    def extrapolate(x: Tensor, i: int) -> Tensor:
        nonlocal latest
        previous, latest = latest, denoise(x, i)
        if previous is None or i == len(step_sizes):
            return latest
        return latest + step_sizes[i] / (2 * step_sizes[i - 1]) * (latest - previous)

    return extrapolate


def _towards(clean: Tensor, x: Tensor, kept: Tensor) -> Tensor:
    return clean + kept * (x - clean)


SAMPLERS = {sampler.__name__: sampler for sampler in (ddpm, ddim, dpm_solver, sde_dpm_solver)}
