"""The mean and power spectrum of a set of images, and the bands in which it has excess power."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from freqdiff.data.bands import Band, BandSettings, BandTransform
from freqdiff.data.dataset import Dataset, load_images
from freqdiff.data.sources.memory import as_location
from freqdiff.errors import InputError
from freqdiff.files import atomically, cache_dir, digest
from freqdiff.noise.grid import cycles_per_pixel, filtered, half_plane, in_band, radius

SMALLEST_POWER = 1e-6
IMAGES_MEASURED = 10_000  # This many images give each bin's power to about 1%.
NO_BANDS = BandSettings()

MOST_BANDS = 4
MOST_RINGS = 200
WIDEST = 0.3
LEAST_STEP = 2.0  # the smallest power ratio across each edge of an excess band
LEAST_PEAK = 4.0  # the smallest ratio of a peak's power to that of its neighbours, in every direction


@dataclass(frozen=True)
class Spectrum:
    mean: Tensor  # (C, H, W): the mean image μ
    axes: Tensor  # (C, C): the principal colour axes as columns, the strongest first
    power: Tensor  # (C, H, W): S around μ along each axis, in fft2 order; unit white noise has S = 1

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw `count` signals from the Gaussian with this mean and spectrum."""
        white = torch.randn(count, *self.mean.shape, generator=generator)
        return self.shaped(white, half_plane(self.power))

    def shaped(self, white: Tensor, variance: Tensor) -> Tensor:
        """Turn white noise into μ plus noise with this half-plane variance along each colour axis."""
        return self.mean + self.in_channels(filtered(white, variance.sqrt()))

    def in_channels(self, along_axes: Tensor) -> Tensor:
        """Convert images from the principal colour axes to the data's own channels."""
        return torch.einsum("ck,nkhw->nchw", self.axes, along_axes)

    @classmethod
    def measure(cls, images: np.ndarray | Tensor, bands: BandSettings = NO_BANDS) -> Self:
        """Measure stored (N, C, H, W) images after the band transform, reading a chunk at a time."""
        count, channels, height, width = images.shape
        transform = BandTransform.of(bands, (height, width))
        sums = (chunk.sum(0, dtype=torch.float64) for chunk in transform.chunks(images))
        mean = sum(sums) / torch.tensor(count)
        cross = torch.zeros(height, width, channels, channels, dtype=torch.float64)
        for chunk in transform.chunks(images):
            coefficients = torch.fft.fft2(chunk - mean, norm="ortho")
            # This gives the real part of the cross-spectrum at a fraction of the cost of a complex product.
            parts = torch.view_as_real(coefficients).permute(2, 3, 1, 0, 4).flatten(3)
            cross += parts @ parts.mT / count
        axes = torch.linalg.eigh(cross.mean((0, 1))).eigenvectors.flip(1)
        power = torch.einsum("ak,hwab,bk->khw", axes, cross, axes).clamp(min=SMALLEST_POWER)
        return cls(mean.float(), axes.float().contiguous(), power.float().contiguous())

    @classmethod
    def of_users(cls, images: Any) -> Self:
        """Measure a user's uint8 or float images, sampling across the set in case it is sorted by class."""
        if not isinstance(images, np.ndarray | Tensor):
            images = load_images(as_location(images))
        spread = torch.asarray(images[:: -(-len(images) // IMAGES_MEASURED)], copy=True, device="cpu")
        if spread.ndim != 4 or not (spread.dtype == torch.uint8 or spread.is_floating_point()):
            raise InputError(
                f"images should be uint8 or float (N, C, H, W), not {images.dtype} {tuple(images.shape)}."
            )
        return cls.measure(spread.float() if spread.is_floating_point() else spread)

    @classmethod
    def of(cls, dataset: Dataset, bands: BandSettings = NO_BANDS) -> Self:
        """Return the spectrum of a data set's training images, which is measured once and then cached."""
        path = (
            cache_dir() / "spectra" / f"{digest(dataset.fingerprint, bands.corrupt, bands.omit)}.safetensors"
        )
        with suppress(OSError, SafetensorError):  # The cached file may be missing or damaged.
            return cls(**load_file(path))
        spectrum = cls.measure(dataset.train[:IMAGES_MEASURED], bands)
        with atomically(path) as scratch:
            save_file(vars(spectrum), scratch)
        return spectrum


@dataclass(frozen=True)
class Excess:
    band: Band
    ratio: float  # the band's power relative to the power around it


def fitted_slope(spectrum: Spectrum, without: list[Excess]) -> float | None:
    """Fit s in S ∝ ‖f‖^s outside the bands in `without`, with each octave counting equally."""
    power = spectrum.power.mean(0).double().numpy()
    r = radius(*power.shape).numpy()
    used = (r > 0) & ~np.any([in_band(r, *excess.band) for excess in without] or [r < 0], axis=0)
    if len(np.unique(r[used])) < 2:
        return None
    return float(np.polyfit(np.log(r[used]), np.log(power[used]), 1, w=1 / r[used])[0])


def excess_bands(spectrum: Spectrum) -> list[Excess]:
    """Find bands of excess power: rings of noise, and rings through the peaks of stripes or halftones."""
    r = radius(*spectrum.power.shape[1:]).numpy()
    # Averaging log power weights all colour axes equally, including faint ones where added noise stands out.
    level = spectrum.power.double().log().mean(0).numpy()
    found: list[Excess] = []
    usable = r > 0
    while len(found) < MOST_BANDS and (ring := _strongest_ring(level, r, usable)):
        found.append(ring)
        usable &= ~in_band(r, *ring.band)
    for peak in _peaks(spectrum, r):
        if len(found) < MOST_BANDS and all(
            peak.band.high <= e.band.low or e.band.high <= peak.band.low for e in found
        ):
            found.append(peak)
    return sorted(found, key=lambda excess: excess.band)


def _strongest_ring(level: np.ndarray, r: np.ndarray, usable: np.ndarray) -> Excess | None:
    """Find the ring whose own offset best improves a smooth fit of log power, if its edges are sharp."""
    radii, level, trend = r[usable], level[usable], _smooth_terms(r)[usable]
    edges = _edges(radii)
    if len(edges) < 12:
        return None
    basis, singular, _ = np.linalg.svd(trend, full_matrices=False)
    basis = basis[:, singular > 1e-8 * singular[0]]
    residual = level - basis @ (basis.T @ level)
    # Running sums over the radius give every ring's least-squares gain at once.
    order = np.argsort(radii)
    columns = np.column_stack([np.ones_like(radii), residual, basis])[order]
    running = np.vstack([0 * columns[:1], columns.cumsum(0)])[np.searchsorted(radii[order], edges)]
    sums = running[None] - running[:, None]
    novelty = sums[..., 0] - (sums[..., 2:] ** 2).sum(-1)
    narrow = (edges[None] > edges[:, None]) & (edges[None] - edges[:, None] <= WIDEST)
    gain = np.where(narrow & (sums[..., 1] > 0), sums[..., 1] ** 2 / novelty.clip(min=1e-6), 0)
    low, high = np.unravel_index(gain.argmax(), gain.shape)
    band = Band(float(edges[low]), float(edges[high]))
    inside = in_band(radii, *band)
    if not gain[low, high]:
        return None
    fit = np.linalg.lstsq(np.column_stack([inside, basis]), level)[0]
    above_trend = level - basis @ fit[1:]
    steps = [_step(above_trend, radii - band.low), _step(above_trend, band.high - radii)]
    if min(steps[: 1 + (band.high < 1)]) < np.log(LEAST_STEP):
        return None
    return Excess(band, float(np.exp(fit[0])))


def _smooth_terms(r: np.ndarray) -> np.ndarray:
    """Return regressors for a clean spectrum: radial decay, preferred directions and power on the axes."""
    fy, fx = np.meshgrid(*map(np.fft.fftfreq, r.shape), indexing="ij")
    angle, log_r = np.arctan2(fy, fx), np.log(r.clip(min=1e-9))
    directions = [np.cos(2 * angle), np.cos(4 * angle), fy == 0, fx == 0]
    return np.stack([r**0, r, r**2, log_r, *directions, *(r * term for term in directions)], -1)


def _edges(radii: np.ndarray) -> np.ndarray:
    """Return candidate band edges: radii midway between those of the frequencies, and 1."""
    distinct = np.unique(radii)
    between = np.unique(((distinct[:-1] + distinct[1:]) / 2).round(3))
    return np.append(between[:: -(-len(between) // MOST_RINGS) or 1], 1.0)


def _step(values: np.ndarray, depth: np.ndarray, count: int = 12) -> float:
    """Return the median just inside an edge, where `depth` is positive, minus the median just outside."""
    nearest = np.argsort(np.abs(depth), kind="stable")
    within, beyond = (values[nearest][side][:count] for side in (depth[nearest] >= 0, depth[nearest] < 0))
    return float(np.median(within) - np.median(beyond)) if len(within) and len(beyond) else 0.0


def _peaks(spectrum: Spectrum, r: np.ndarray) -> list[Excess]:
    # A pattern that is the same in every image lies in the mean, and not in the spectrum around it.
    power = (spectrum.power + torch.fft.fft2(spectrum.mean, norm="ortho").abs() ** 2).mean(0).numpy()
    shifts = [(y, x) for y in range(-3, 4) for x in range(-3, 4) if max(abs(y), abs(x)) > 1]
    around = np.zeros_like(power)
    # Opposite neighbours are paired, so that the spectrum's slope cancels.
    for y, x in shifts[: len(shifts) // 2]:
        pair = np.roll(power, (y, x), (0, 1)) * np.roll(power, (-y, -x), (0, 1))
        np.maximum(around, np.sqrt(pair), out=around)
    ratio = np.where(cycles_per_pixel(*r.shape).numpy() * min(r.shape) > 2, power / around, 0)
    # A pattern leaks into the bin on either side, so the band's half-width reaches past those bins.
    reach = 1.5 * 2**0.5 / min(r.shape)
    strongest = np.argsort(-ratio, axis=None)[: int((ratio > LEAST_PEAK).sum())]
    return [
        Excess(Band(round(max(0, centre - reach), 3), round(min(1, centre + reach), 3)), float(height))
        for centre, height in zip(r.flat[strongest].tolist(), ratio.flat[strongest], strict=True)
    ]
