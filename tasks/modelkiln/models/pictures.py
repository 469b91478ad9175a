"""Opens the pictures that a user gives to `sample`."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError

_PNG_SIGNATURE_BYTES = 8
_CHECKSUM_BYTES = 4
_LONGEST_KEYWORD = 79
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_ON_ITS_SIDE = (5, 6, 7, 8)


class PictureError(KilnError):
    """Says that a picture is at fault, and not the component that was being sized to fit it."""


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(path) as picture:
            yield picture
    except Image.DecompressionBombError:
        raise PictureError(f"The picture {path} has more pixels than Pillow will open. Scale it down.") from None
    except OSError as error:
        if error.errno:
            raise PictureError(f"Cannot read the picture {path}: {error.strerror}. Check that file.") from None
        raise PictureError(f"{path} is not a picture that Pillow can read. Save it as a PNG.") from None


def in_eight_bits(picture: Any) -> Any:
    """Scales a picture of 16 bits or of floats to 8 bits. Pillow would clip its values, and so turn it white."""
    import numpy as np
    from PIL import Image

    if picture.mode[0] not in "IF":
        return picture
    pixels = np.asarray(picture)
    white = 1 if picture.mode == "F" else 65535
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise PictureError(
            f"{getattr(picture, 'filename', '') or 'A picture'} has values from {pixels.min()} to {pixels.max()}, and "
            f"its format has them from 0 to {white}. Scale them, or save it as an 8-bit or 16-bit PNG."
        )
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))


def _has_late_orientation(png: str) -> bool:
    """Says whether a chunk after a PNG's pixels may hold an orientation, without reading the pixels."""
    from PIL.PngImagePlugin import ChunkStream

    # Pillow too stops without complaint where the chunks are cut short or damaged.
    with Path(png).open("rb") as file, contextlib.suppress(struct.error, SyntaxError):
        file.seek(_PNG_SIGNATURE_BYTES)
        chunks, is_late = ChunkStream(file), False
        for kind, start, length in iter(chunks.read, None):
            is_late |= kind == b"IDAT"
            keyword = file.read(_LONGEST_KEYWORD).partition(b"\0")[0] if kind in _TEXT_CHUNKS else None
            if is_late and (kind == b"eXIf" or keyword in _ORIENTATION_KEYWORDS):
                return True
            file.seek(start + length + _CHECKSUM_BYTES)
    return False


def size_of(path: str) -> tuple[int, int]:
    """Returns the height and width of an `image` once it is turned upright, as a rule without decoding it."""
    from PIL import ExifTags, Image

    if not Path(path).is_file():
        raise PictureError(f"image: {path} is not a file. Give the path of a picture, as in image=photo.png.")
    with opened(path) as picture:
        # Only in decoding does Pillow read past a PNG's pixels, or turn a TIFF and drop its orientation.
        if picture.format == "TIFF" or (picture.format == "PNG" and _has_late_orientation(path)):
            picture.load()
        # A PNG's own `getexif` would decode every picture.
        is_on_its_side = Image.Image.getexif(picture).get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        return (picture.width, picture.height) if is_on_its_side else (picture.height, picture.width)
