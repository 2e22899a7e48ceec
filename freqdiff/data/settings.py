"""The `data.*` settings."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from freqdiff.schema import Section

Size = tuple[int, int]
DataKind = Literal["auto", "pictures", "values"]

MAX_SIDE = 4096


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

    column: str | None = None
    """The Parquet column or `.npz` array to read, where several hold images."""

    labels: bool = False
    """Read each image's class, from its folder or from a label column."""

    label_column: str | None = None
    """The column or array that holds the labels, where its name does not tell or several could."""

    kind: DataKind = "auto"
    """`pictures` become 8-bit grey or colour. `values` keep every channel and bit, and are normalised."""

    axes: str | None = None
    """The axis order of each array or TIFF file, such as `NHWC` or `CHW`. None infers it from the file."""

    @field_validator("axes")
    @classmethod
    def _as_axis_letters(cls, axes: str | None) -> str | None:
        if axes is None:
            return None
        if not re.fullmatch("N*(CHW|HWC|HW)", axes.upper()):
            raise ValueError(
                f"{axes!r} is not an order of axes: write CHW, HWC or HW, after an N for each axis that "
                "counts images, as in NCHW."
            )
        return axes.upper()

    @field_validator("size", mode="before")
    @classmethod
    def _as_height_and_width(cls, size: Any) -> Size | None:
        if size is None:
            return None
        sides = size if isinstance(size, list | tuple) else re.split("[x×]", str(size).lower())
        if len(sides) not in (1, 2) or not all(str(side).strip().isdecimal() for side in sides):
            raise ValueError(f"{size!r} is not a size: write 32, [32, 48] or 32x48 (height first).")
        height, width = int(sides[0]), int(sides[-1])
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
