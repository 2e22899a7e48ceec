"""Samples as pictures."""

import io
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from freqdiff.data.treatment import to_pixels

GRID_IMAGES = 64
SMALLEST_TILE_PX = 64
MOST_CHANNELS_SHOWN = 16


def viewable(images: Tensor, pictures: bool = True) -> list[Image.Image]:
    """(N, C, H, W) pixels or signals. Other channels than colours go side by side, over ±3 deviations."""
    if not pictures:
        channels = torch.nn.functional.pad(images[:, :MOST_CHANNELS_SHOWN] / 1.5, (0, 1), value=-1.0)
        images = torch.cat(channels.unbind(1), -1)[:, None, :, :-1]
    pixels = (images if images.dtype == torch.uint8 else to_pixels(images)).cpu().numpy()
    return [Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)) for image in pixels]


def grid(images: Tensor, pictures: bool = True) -> Image.Image:
    """The first images in a square, enlarged without smoothing if they are small."""
    across = 1 if pictures else min(images.shape[1], MOST_CHANNELS_SHOWN)
    tiles = np.stack(
        [np.atleast_3d(np.asarray(tile)) for tile in viewable(images[: GRID_IMAGES // across], pictures)]
    )
    zoom = math.ceil(SMALLEST_TILE_PX / max(images.shape[2:]))
    tiles = tiles.repeat(zoom, 1).repeat(zoom, 2)
    columns = math.ceil(math.sqrt(len(tiles) / across))
    tiles = np.pad(tiles, ((0, -len(tiles) % columns), (1, 1), (1, 1), (0, 0)), constant_values=255)
    sheet = np.vstack(
        [np.hstack(list(tiles[start : start + columns])) for start in range(0, len(tiles), columns)]
    )
    return Image.fromarray(sheet.squeeze(2) if sheet.shape[2] == 1 else sheet)


def grid_png(images: Tensor, pictures: bool = True) -> bytes:
    png = io.BytesIO()
    grid(images, pictures).save(png, "PNG")
    return png.getvalue()
