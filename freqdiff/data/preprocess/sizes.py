"""Choosing one size for a set whose size was not given."""

from collections import Counter

from freqdiff.data.preprocess.resize import DEFAULT_SIDE
from freqdiff.data.settings import Size
from freqdiff.errors import InputError
from freqdiff.terminal import counted, some_of

_MOST_ODD_SHARE = 0.1


def have_no_usual_size(sizes: Counter[Size], images: int) -> bool:
    """Whether the sizes seen so far, among this many images, already differ too often."""
    return sizes.total() - max(sizes.values(), default=0) > _MOST_ODD_SHARE * images


def usual_size(sizes: Counter[Size], images: int) -> Size:
    return (DEFAULT_SIDE, DEFAULT_SIDE) if have_no_usual_size(sizes, images) else sizes.most_common(1)[0][0]


def odd_size_note(names: list[str], size: Size) -> str:
    return f"Resized {counted(len(names), 'image')} to the {_text(size)} of the rest: {some_of(names)}."


def several_sizes(first: str, first_size: Size, other: str, other_size: Size) -> InputError:
    return InputError(
        f"{first} is {_text(first_size)} but {other} is {_text(other_size)}, and resizing values changes "
        "their spectrum: keep one size with data.include or data.exclude, cut patches with data.crop=true "
        "and a data.size that fits in each, or set data.size alone to resize them."
    )


def _text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
