"""Samples as pictures."""

import io
import math

import numpy as np
from PIL import Image
from torch import Tensor

GRID_IMAGES = 64
SMALLEST_TILE_PX = 64


def to_picture(image: np.ndarray) -> Image.Image:
    """From uint8 (C, H, W)."""
    return Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))


def grid_png(images: Tensor) -> bytes:
    """The first of uint8 (N, C, H, W) `images` in a square, enlarged without smoothing if they are small."""
    tiles = images[:GRID_IMAGES].cpu().numpy()
    zoom = math.ceil(SMALLEST_TILE_PX / max(tiles.shape[2:]))
    tiles = tiles.repeat(zoom, 2).repeat(zoom, 3)
    columns = math.ceil(math.sqrt(len(tiles)))
    tiles = np.pad(tiles, ((0, -len(tiles) % columns), (0, 0), (1, 1), (1, 1)), constant_values=255)
    sheet = np.block([list(tiles[start : start + columns]) for start in range(0, len(tiles), columns)])
    png = io.BytesIO()
    to_picture(sheet).save(png, "PNG")
    return png.getvalue()
