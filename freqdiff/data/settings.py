"""The `data.*` settings."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from freqdiff.schema import Section

Size = tuple[int, int]
DataKind = Literal["auto", "pictures", "values"]

MAX_SIDE = 4096


def _lengths(given: Any) -> tuple[int, ...]:
    """Return the numbers in `32`, `[32, 48]` or `32x48`, or none if there is anything else."""
    parts = given if isinstance(given, list | tuple) else re.split("[x×]", str(given).lower())
    return tuple(map(int, parts)) if all(str(part).strip().isdecimal() for part in parts) else ()


class DataSettings(Section):
    size: Size | None = None
    """Height and width, given as `32`, `[32, 48]` or `32x48`. None leaves the choice to the data set."""

    crop: bool = False
    """Cut patches of `size` at native resolution instead of resizing."""

    patches: int = Field(default=16, ge=1, strict=True)
    """With `crop`, the most patches taken from one image."""

    group_by: Literal["folder"] | None = None
    """`folder` keeps the images of one folder in one split."""

    limit: int | None = Field(default=None, ge=1, strict=True)
    """The most images to use, spread over the whole set. None uses all."""

    include: tuple[str, ...] = ()
    """Patterns for the files to read, such as `images` or `*.jpg`. With none, all are read."""

    exclude: tuple[str, ...] = ()
    """Patterns for the files to leave out, such as `masks` or `*_mask.png`."""

    column: str | None = None
    """The Parquet column or the array to read, where several hold images."""

    labels: bool = False
    """Read each image's class, from its folder or from a label column."""

    label_column: str | None = None
    """The column or array that holds the labels, where its name does not tell or several could."""

    kind: DataKind = "auto"
    """`pictures` become 8-bit grey or colour. `values` keep every channel and bit, and are normalised."""

    axes: str | None = None
    """The axis order of each array or TIFF file, such as `NHWC` or `CHW`. None infers it from the file."""

    shape: tuple[int, ...] | None = None
    """The image that each flat row of an array fills, such as `28x28` or `3x32x32`."""

    @field_validator("include", "exclude", mode="before")
    @classmethod
    def _as_patterns(cls, given: Any) -> tuple[str, ...]:
        patterns = given if isinstance(given, list | tuple) else [] if given is None else [given]
        # YAML reads the name of a folder such as 2024 as a number.
        if not all(type(pattern) in (str, int) and str(pattern).strip("./ ") for pattern in patterns):
            raise ValueError(f'{given!r} is not a pattern: write masks, *.png or ["masks", "*.png"].')
        return tuple(map(str, patterns))

    @field_validator("axes")
    @classmethod
    def _as_axis_letters(cls, axes: str | None) -> str | None:
        if axes is None:
            return None
        if sorted(axes.upper().replace("N", "")) not in (["H", "W"], ["C", "H", "W"]):
            raise ValueError(
                f"{axes!r} is not an order of axes: write H, W, at most one C, and an N for each axis that "
                "counts images, in any order, as in NCHW or HWN."
            )
        return axes.upper()

    @field_validator("shape", mode="before")
    @classmethod
    def _as_lengths(cls, shape: Any) -> tuple[int, ...] | None:
        if shape is None:
            return None
        if len(lengths := _lengths(shape)) not in (2, 3) or 0 in lengths:
            raise ValueError(f"{shape!r} is not the shape of an image: write 28x28, 3x32x32 or [32, 32, 3].")
        return lengths

    @field_validator("size", mode="before")
    @classmethod
    def _as_height_and_width(cls, size: Any) -> Size | None:
        if size is None:
            return None
        if len(sides := _lengths(size)) not in (1, 2):
            raise ValueError(f"{size!r} is not a size: write 32, [32, 48] or 32x48 (height first).")
        height, width = sides[0], sides[-1]
        if not (1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
            raise ValueError(f"each side should be from 1 to {MAX_SIDE} pixels, not {height}x{width}.")
        return height, width

    @model_validator(mode="after")
    def _patches_need_crop(self) -> Self:
        if not self.crop and self.patches != type(self).model_fields["patches"].default:
            raise ValueError("patches has no effect without crop: set data.crop=true as well.")
        return self

    @model_validator(mode="after")
    def _label_column_needs_labels(self) -> Self:
        if self.label_column is not None and not self.labels:
            raise ValueError("label_column has no effect without labels: set data.labels=true as well.")
        return self
