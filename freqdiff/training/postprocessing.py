"""Converts a sampler's output to images, and images to grids for viewing."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from freqdiff.data.bands import Band, BandSettings, kept_frequencies, refill, to_pixels
from freqdiff.noise.grid import filtered, half_plane

GRID_IMAGES = 64
SMALLEST_TILE_PX = 64
MOST_CHANNELS_SHOWN = 16


@dataclass(frozen=True)
class Postprocess:
    """Converts samples to the data set's format: uint8 if `pictures`, and otherwise the float signal."""

    pictures: bool = True
    omitted: Sequence[Band] = ()  # the bands to filter out
    refill: bool = False  # whether to refill those bands afterwards

    def __call__(self, signal: Tensor) -> Tensor:
        if (kept := kept_frequencies(self.omitted, *signal.shape[-2:])) is not None:
            kept = half_plane(kept).to(signal)
            signal = filtered(signal, kept)
            if self.refill:
                signal = refill(signal, kept, bounded=self.pictures)
        return to_pixels(signal) if self.pictures else signal


# An evaluation is specified by how the samples are processed and which bands alter the reference images.
EvalSpec = tuple[Postprocess, BandSettings]


def viewable(images: Tensor, pictures: bool = True) -> list[Image.Image]:
    return list(map(_picture, _pixels(images, pictures)))


def grid(images: Tensor, pictures: bool = True) -> Image.Image:
    """Tile the first images in a square, enlarged without smoothing if they are small."""
    from torchvision.utils import make_grid  # torchvision takes a second to import.

    across = 1 if pictures else min(images.shape[1], MOST_CHANNELS_SHOWN)
    tiles, zoom = (
        _pixels(images[: GRID_IMAGES // across], pictures),
        math.ceil(SMALLEST_TILE_PX / max(images.shape[2:])),
    )
    tiles = tiles.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    sheet = make_grid(tiles, math.ceil(math.sqrt(len(tiles) / across)), pad_value=255)
    return _picture(sheet[: tiles.shape[1], 1:-1, 1:-1])


def grid_png(images: Tensor, pictures: bool = True) -> bytes:
    png = io.BytesIO()
    grid(images, pictures).save(png, "PNG")
    return png.getvalue()


def _pixels(images: Tensor, pictures: bool) -> Tensor:
    """Return uint8 pixels. Non-colour channels go side by side, with black to white at ±3 deviations."""
    if not pictures:
        channels = torch.nn.functional.pad(images[:, :MOST_CHANNELS_SHOWN] / 1.5, (0, 1), value=-1.0)
        images = torch.cat(channels.unbind(1), -1)[:, None, :, :-1]
    return (images if images.dtype == torch.uint8 else to_pixels(images)).cpu()


def _picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
