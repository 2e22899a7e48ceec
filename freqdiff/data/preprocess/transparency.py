"""Deciding whether a set's last channel is opacity, and which background leaves its shapes visible."""

from collections import Counter
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from freqdiff.data.readers.base import NotPictures
from freqdiff.data.readers.images import Picture, full_scale
from freqdiff.errors import InputError
from freqdiff.terminal import counted, some_of

WHITE = 255
BACKGROUNDS = {WHITE: "white", 0: "black", 128: "grey"}  # in order of preference

_JUDGED_SIDE = 32
_VISIBLE_CONTRAST = 0.1
_LEAST_VISIBLE_SHARE = 0.1
_MOST_HIDDEN_SHARE = 0.01


class Alpha(NamedTuple):
    """What one image's last channel looks like."""

    role: Literal["opacity", "band", "either", "constant"]
    hidden_on: tuple[int, ...] = ()
    """The backgrounds on which the image's shape cannot be seen."""


def judge_alpha(picture: Picture) -> Alpha | None:
    """Describe a picture's alpha channel, or return None if it hides nothing."""
    pixels = picture.pixels
    if isinstance(pixels, Image.Image):
        if pixels.mode != "RGBA":
            return None
        pixels = np.asarray(pixels.resize((_JUDGED_SIDE, _JUDGED_SIDE), Image.Resampling.NEAREST))
    elif pixels.shape[2] in (1, 3):
        return None
    rows, columns = (max(1, side // _JUDGED_SIDE) for side in pixels.shape[:2])
    planes = pixels[::rows, ::columns].reshape(-1, pixels.shape[2]).T.astype(np.float32, order="C")
    planes /= full_scale(pixels.dtype)
    colour, alpha = planes[:-1], planes[-1]
    low, high, total = alpha.min(), alpha.max(), alpha.sum()
    if low == high:
        return None if low == 1 else Alpha("constant")
    hidden_on: tuple[int, ...] = ()
    if total < (1 - _LEAST_VISIBLE_SHARE) * alpha.size:
        colour = colour / np.maximum(alpha, 1e-6) if picture.premultiplied else colour
        shades = np.array(list(BACKGROUNDS), np.float32)[:, None] / WHITE
        contrast = np.maximum(colour.max(axis=0) - shades, shades - colour.min(axis=0))
        is_hidden = (contrast > _VISIBLE_CONTRAST) @ alpha < _LEAST_VISIBLE_SHARE * total
        hidden_on = tuple(shade for shade, hidden in zip(BACKGROUNDS, is_hidden, strict=True) if hidden)
    if picture.may_be_bands:
        # A band saturates in a few places, and is 0 at a scene's edge. Opacity is mostly one or the other.
        opaque, clear = np.mean(alpha == 1), np.mean(alpha == 0)
        is_band = (opaque < 0.1 and clear < 0.5) or opaque + clear < 0.5
        return Alpha("band" if is_band else "opacity", hidden_on)
    return Alpha("either" if low > 0 and high < 1 and not picture.premultiplied else "opacity", hidden_on)


def check_is_opacity(where: str, alphas: list[Alpha], images: int) -> None:
    """Refuse to lay a set over a background if the last channel of most of its images is a measurement."""
    roles = Counter(alpha.role for alpha in alphas)
    half = (images - roles["constant"]) / 2
    if roles["band"] > half:
        raise NotPictures(f"{where} has a last channel that is not opacity.")
    if roles["band"] + roles["either"] > half:
        raise InputError(
            f"the alpha channel of most images in {where} is nowhere opaque or clear, so it could be "
            "transparency or a band such as infrared: set data.kind=pictures to lay the images over a "
            "background, or data.kind=values to keep it as a channel."
        )


def choose_background(where: str, alphas: dict[str, Alpha], images: int, must_show_all: bool) -> int:
    """Return the first background that hides next to no image, or else the one that hides fewest."""
    hidden = {shade: _hidden(alphas, shade) for shade in BACKGROUNDS}
    for shade, names in hidden.items():
        if len(names) <= _MOST_HIDDEN_SHARE * images:
            return shade
    if must_show_all:
        examples = ", ".join(f"{BACKGROUNDS[shade]} hides {names[0]}" for shade, names in hidden.items())
        raise InputError(
            f"{where} has shapes that only their transparency shows, on any background ({examples}): set "
            "data.kind=values to keep alpha as a channel, or data.kind=pictures to use the background "
            "that hides fewest."
        )
    return min(hidden, key=lambda shade: len(hidden[shade]))


def background_notes(alphas: dict[str, Alpha], background: int) -> list[str]:
    notes, shade = [], BACKGROUNDS[background]
    if background != WHITE and (names := _hidden(alphas, WHITE)):
        notes.append(f"Transparent images were laid over {shade}, since white would hide {some_of(names)}.")
    elif alphas:
        notes.append(f"Laid {counted(len(alphas), 'transparent image')} over {shade}.")
    if names := _hidden(alphas, background):
        notes.append(f"A {shade} background hides {counted(len(names), 'image')}: {some_of(names)}.")
    return notes


def _hidden(alphas: dict[str, Alpha], background: int) -> list[str]:
    return [name for name, alpha in alphas.items() if background in alpha.hidden_on]


def flattened(picture: Picture, background: int) -> Picture:
    """Lay an 8-bit picture over the background. A deeper one waits until the set's white level is known."""
    pixels = picture.pixels
    if isinstance(pixels, Image.Image):
        if pixels.mode != "RGBA":
            return picture
        flat = Image.new("RGB", pixels.size, (background,) * 3)
        flat.paste(pixels, mask=pixels)
        return picture._replace(pixels=flat)
    if pixels.shape[2] in (1, 3):
        return picture
    colour, opacity = pixels[..., :-1], pixels[..., -1:].astype(np.float32) / full_scale(pixels.dtype)
    if not picture.premultiplied:
        colour = (colour * opacity).astype(colour.dtype)
    return picture._replace(pixels=colour, opacity=opacity)
