"""A contact sheet of the prepared training images, which shows at a glance whether they were read rightly."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from freqdiff.data.dataset import Dataset
from freqdiff.data.splits import TRAIN
from freqdiff.files import atomically

SHEET_FILE = "contact-sheet.png"
COLUMNS, ROWS = 8, 8
TILE_PIXELS, GAP_PIXELS, CAPTION_PIXELS = 128, 4, 14
BACKGROUND = 128, 144, 168  # This colour sets off black, white and grey images alike.


def save_contact_sheet(dataset: Dataset, folder: Path) -> Path:
    """Draw the first training images, which are a fair sample. Values get a tile for each channel."""
    shown = (
        np.linspace(0, dataset.train.shape[1] - 1, min(dataset.train.shape[1], COLUMNS)).round().astype(int)
    )
    channels = shown.tolist() if dataset.units else [None]
    count = ROWS * (COLUMNS // len(channels))
    images = dataset.train[:count]
    pixels = _as_grey_levels(images[:, shown]) if dataset.units else images
    tiles, captions = [], []
    for number, image in enumerate(pixels):
        name = [dataset.classes[dataset.labels[TRAIN][number]]] if dataset.classes else []
        for place, channel in enumerate(channels):
            planes = image if channel is None else image[place : place + 1]
            tiles.append(Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)))
            of_several = channel is not None and len(channels) > 1
            captions.append(", ".join([f"channel {channel}"] * of_several + name))
    with atomically(folder / SHEET_FILE) as scratch:
        _laid_out(tiles, captions, COLUMNS // len(channels) * len(channels)).save(scratch)
    return folder / SHEET_FILE


def _as_grey_levels(values: np.ndarray) -> np.ndarray:
    """Stretch each channel once for all the images, so that their differences in level stay visible."""
    low, high = np.percentile(values, [0.1, 99.9], axis=(0, 2, 3), keepdims=True)
    return (255 * ((values - low) / np.where(high > low, high - low, 1)).clip(0, 1)).round().astype(np.uint8)


def _laid_out(tiles: list[Image.Image], captions: list[str], columns: int) -> Image.Image:
    # Small images are enlarged by a whole factor and without smoothing, so that their own pixels show.
    scale = TILE_PIXELS // max(tiles[0].size) or TILE_PIXELS / max(tiles[0].size)
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS
    width, height = (math.ceil(side * scale) for side in tiles[0].size)
    across, down = width + GAP_PIXELS, height + GAP_PIXELS + (CAPTION_PIXELS if any(captions) else 0)
    size = columns * across + GAP_PIXELS, math.ceil(len(tiles) / columns) * down + GAP_PIXELS
    sheet = Image.new("RGB", size, BACKGROUND)
    for number, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        cell = Image.new("RGB", (width, down), BACKGROUND)  # A long caption is cut off at its edge.
        cell.paste(tile.resize((width, height), resampling))
        ImageDraw.Draw(cell).text((0, height + 1), " ".join(caption.split()), "black")
        sheet.paste(cell, (GAP_PIXELS + number % columns * across, GAP_PIXELS + number // columns * down))
    return sheet
