"""A diffusion process: its noise, training loss, starting distribution, sampling and SNR profile."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from freqdiff.data.bands import Band, into_range, kept_frequencies
from freqdiff.data.spectrum import Spectrum
from freqdiff.diffusion.recipes import DDPM, Level, Predictor, Recipe
from freqdiff.diffusion.samplers import SAMPLERS
from freqdiff.diffusion.stock import STOCK, StockSampler
from freqdiff.noise.grid import filtered, half_plane, radial_profile
from freqdiff.noise.operator import Amplitudes, Operator
from freqdiff.noise.schedule import Schedule

DROWNED_SNR = 0.1  # Sampling starts where the strongest frequency has this SNR.
CLEAN_SNR = 12  # Sampling ends where the weakest frequency has this SNR.


@dataclass(frozen=True)
class Clip:
    """How a sampler keeps x̂_0 in range: a clamp, or Imagen's dynamic thresholding at a `quantile`."""

    limit: float = 1.0
    quantile: float | None = None

    def __call__(self, images: Tensor) -> Tensor:
        if self.quantile is None:
            return images.clamp(-self.limit, self.limit)
        scale = images.abs().flatten(1).quantile(self.quantile, 1).clamp(1, self.limit).view(-1, 1, 1, 1)
        return images.clamp(-scale, scale) / scale


@dataclass(frozen=True)
class Process:
    """A forward process. Loss and sampler take the same one, so they cannot disagree about the noise."""

    operator: Operator
    spectrum: Spectrum
    schedule: Schedule = field(default_factory=Schedule.linear)
    recipe: Recipe = field(default_factory=DDPM)
    omitted: Sequence[Band] = ()
    bounded: bool = True  # whether the images lie in [−1, 1], once any omitted band is back
    # If true, training covers only the sampler's noise range, and the loss allows for the sampler's clamp.
    trains_as_sampled: bool = False
    clip: Clip = field(default_factory=Clip)  # applied only if `bounded`
    # If set, `reverse` can also sample as a stock pipeline does, which ignores the operator on purpose.
    stock: StockSampler | None = None

    def kept(self) -> Tensor | None:
        return kept_frequencies(self.omitted, *self.spectrum.mean.shape[-2:])

    def amplitudes(self) -> Amplitudes:
        height, width = self.spectrum.mean.shape[-2:]
        return self.operator.trainable(height, width, self.kept())

    def worst_final_snr(self) -> float:
        """Return the highest SNR left at T. Above 1, the Gaussian start decides that frequency."""
        sigma = self.schedule.sigma[-1]
        return float((self.spectrum.power / (sigma * self.amplitudes().at(sigma)) ** 2).max())

    def noise_range(self) -> range:
        """Return the timesteps at which there is something to denoise, for this data under this operator.

        Above them noise drowns every frequency, so the Gaussian start is already right and a network can add
        only its own error, times σ. Below them the noise is faint beside the signal at every frequency.
        """
        ratios = torch.stack([self.spectrum.power / w**2 for w in self.amplitudes().ends])
        ratios = ratios if (kept := self.kept()) is None else ratios[..., kept]
        return self.schedule.between(
            float(ratios.min() / CLEAN_SNR) ** 0.5, float(ratios.max() / DROWNED_SNR) ** 0.5
        )

    def timesteps(self, count: int) -> Tensor:
        """Return the timesteps that a sampler visits in at most `count` steps."""
        among = range(len(self.schedule.alpha_bar)) if self.stock else self.noise_range()
        return self.schedule.timesteps(count, among)

    def training_timesteps(self) -> Tensor:
        """Return the timesteps that training draws from uniformly."""
        among = self.noise_range() if self.trains_as_sampled else range(len(self.schedule.alpha_bar))
        return self.recipe.timesteps(self.schedule, among)

    def on(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> "Diffusion":
        return Diffusion(self, torch.device(device), dtype)


class Diffusion:
    """A process with its tensors on one device. No method copies a value back to the host."""

    def __init__(self, process: Process, device: torch.device, dtype: torch.dtype) -> None:
        def resident(values: Tensor) -> Tensor:
            return values.to(device, dtype).contiguous()

        spectrum, kept = process.spectrum, process.kept()
        self.recipe, self.bounded, self.clip = process.recipe, process.bounded, process.clip
        self.stock = process.stock
        clamps = self.bounded and self.clip == Clip() and kept is None
        # Only our samplers can sample a recipe that is not stock, so its estimates are always clamped.
        self.forgives_overshoot = clamps and (process.trains_as_sampled or not self.recipe.stock)
        self.data = Spectrum(*map(resident, (spectrum.mean, spectrum.axes, half_plane(spectrum.power))))
        self.sigma = resident(process.schedule.sigma)
        self.amplitudes = process.amplitudes().map(lambda w: resident(half_plane(w)))
        self.kept = None if kept is None else resident(half_plane(kept))

    def level(self, t: Tensor) -> Level:
        sigma = self.sigma[t].view(-1, 1, 1, 1)
        return Level(t, sigma, self.amplitudes.at(sigma), self.data)

    def loss(self, predict: Predictor, clean: Tensor, white: Tensor, t: Tensor) -> Tensor:
        """Return the mean squared error outside the omitted bands, which `clean` must already lack."""
        level = self.level(t)
        error = self.recipe.error(predict, clean, filtered(white, self._only_kept(level.weights)), level)
        if self.forgives_overshoot:
            # The sampler clamps x̂_0, so overshooting a pure black or white pixel costs a sample nothing.
            # The best x̂_0 is unchanged, and a small network can reach it without speckling flat backgrounds.
            error = error.masked_fill((clean.abs() == 1) & (error * clean < 0), 0)
        error = self.recipe.weighted(error, level)
        return (error if self.kept is None else filtered(error, self.kept)).square().mean()

    def start(self, white: Tensor, t: Tensor) -> Tensor:
        """Turn white noise into x ~ N(μ, S + σ²w²). Where w is small, x_T is far from pure noise."""
        level = self.level(t)
        return self.data.shaped(white, self.data.power + (level.sigma * level.weights) ** 2)

    @torch.no_grad()
    def reverse(
        self,
        predict: Predictor,
        white: Tensor,
        timesteps: Tensor,
        sampler: str,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Sample one image from each field of `white` noise. The images lack the omitted bands.

        The stock sampler takes as many steps as there are `timesteps`, but its scheduler places them.
        """
        if sampler == STOCK and self.stock:
            return self.stock.sample(predict, white, len(timesteps), generator)
        timesteps, size = timesteps.to(white.device), white.shape[-2:]
        whole: Tensor | None = None

        def coefficients(images: Tensor) -> Tensor:
            return self._only_kept(torch.fft.rfft2(images))

        def denoise(x: Tensor, i: int) -> Tensor:
            nonlocal whole
            level = self.level(timesteps[i].repeat(len(white)))
            clean = self.recipe.estimate(predict, torch.fft.irfft2(x, s=size), level)
            if not self.bounded:
                return coefficients(clean)
            # Removing a band takes an image out of range, so the clamp applies with that band restored.
            whole = self.clip(clean) if self.kept is None else into_range(clean, self.kept, whole)
            # Adding 0 * clean turns an overflow into NaN, so that the clamp cannot hide divergence.
            return coefficients(whole + 0 * clean)

        def noise() -> Tensor:
            return coefficients(white_noise(white.shape, generator, white.device, white.dtype))

        steps = self.level(timesteps)
        start = coefficients(self.start(white, timesteps[:1]))
        return torch.fft.irfft2(SAMPLERS[sampler](denoise, start, steps.sigma * steps.weights, noise), s=size)

    def _only_kept(self, values: Tensor) -> Tensor:
        return values if self.kept is None else values * self.kept


def white_noise(
    shape: Sequence[int],
    generator: torch.Generator | None,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Draw on the generator's device, as diffusers does, so a CPU generator gives the same noise anywhere."""
    source = generator.device if generator else device
    return torch.randn(shape, generator=generator, device=source, dtype=dtype).to(device)


@dataclass(frozen=True)
class SnrProfile:
    """How the SNR falls in each ring of frequencies, with the rings of `radial_profile`."""

    drowns_at: list[int | None]  # the first timestep with more noise than signal, if there is one
    final_snr: list[float]
    worst_final_snr: float  # the highest over all frequencies and colour axes


def snr_profile(process: Process) -> SnrProfile:
    sigma, amplitudes = process.schedule.sigma, process.amplitudes()
    signal = radial_profile(process.spectrum.power.double().mean(0))[1]
    # Variances mix linearly over time, so they can be averaged over each ring before mixing.
    rings = amplitudes.map(lambda w: radial_profile(w.square())[1].sqrt())
    snr = signal / (sigma[:, None] * rings.at(sigma[:, None])) ** 2
    first = torch.count_nonzero(snr >= 1, 0).tolist()
    return SnrProfile(
        [t if t < len(sigma) else None for t in first], snr[-1].tolist(), process.worst_final_snr()
    )
