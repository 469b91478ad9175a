"""Opens the pictures that a user gives to `sample`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[Any]:
    from PIL import Image

    if not Path(path).is_file():
        raise KilnError(f"{path} is not a file. Name a picture.")
    try:
        with Image.open(path) as picture:
            yield picture
    except (OSError, Image.DecompressionBombError):
        raise KilnError(f"{path} is not a picture that Pillow can read. Save it as a PNG.") from None


def size_of(path: str) -> tuple[int, int]:
    """Returns the height and width of a picture once it is turned upright."""
    from PIL import ExifTags, Image

    with opened(path) as picture:
        # A PNG's own `getexif` decodes the picture, in order to look behind its pixels.
        is_on_its_side = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1) > 4
        return (picture.width, picture.height) if is_on_its_side else (picture.height, picture.width)
