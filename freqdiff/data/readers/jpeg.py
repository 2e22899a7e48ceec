"""Finding JPEGs that were only partly downloaded.

libjpeg decodes zeros as if they were data, and paints grey whatever an early end marker leaves out. It only
warns of either, and Pillow hides its warnings.
"""

import io
from typing import Any

from PIL import Image

from freqdiff.data.readers.base import Unreadable

_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_READ_AHEAD = bytes(16)  # libjpeg reads a few bytes past those that it needs.
_HOLE = bytes(256)
_SPARE_BYTES = 64


def without_filler(image: Any, content: bytes) -> bytes:
    """Return a just-opened JPEG with no end marker or zeroed tail, so that missing data fails to decode."""
    start = image.fp.tell()  # Pillow stops reading where the first scan's data starts.
    has_every_channel = content.startswith(_START_OF_SCAN, start - 8 - 2 * image.layers)
    if "progressive" in image.info or not has_every_channel:
        return content  # An image of several scans is decoded only once its end marker has been read.
    end = content.rfind(_END_OF_IMAGE, start)
    if end < 0:
        return content.rstrip(b"\0") + _READ_AHEAD
    if content.find(_HOLE, start, end) >= 0:
        # A flat area can be coded as zeros too, but then the data runs out just as the picture ends.
        end = content.find(_END_OF_IMAGE, start)
        if content.find(_HOLE, start, end) >= 0 and not _fits(content[:end]):
            end = len(content[:end].rstrip(b"\0"))
            if not _fits(content[:end]):
                raise Unreadable("a part of it is zeroed")
    return b"".join((memoryview(content)[:end], _READ_AHEAD))


def _fits(content: bytes) -> bool:
    return _decodes(content + _READ_AHEAD) and not _decodes(content[:-_SPARE_BYTES])


def _decodes(content: bytes) -> bool:
    try:
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        image.draft(None, (1, 1))
        image.load()
    except OSError:
        return False
    return True
