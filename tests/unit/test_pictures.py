"""Planning finds the size at which a picture is later opened, and says what is wrong with one that cannot be."""

import io

import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from modelkiln.models.pictures import PictureError, opened, size_of

WIDE, TALL = (20, 30), (30, 20)


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


def write(path, **options):
    Image.new("RGB", WIDE[::-1]).save(path, **options)
    return str(path)


def write_with_late_chunk(path, kind, data):
    write(path)
    PngImagePlugin.putchunk(chunk := io.BytesIO(), kind, data)
    plain = path.read_bytes()
    path.write_bytes(plain[:-12] + chunk.getvalue() + plain[-12:])
    return str(path)


def size_when_drawn(path):
    with opened(path) as picture:
        return ImageOps.exif_transpose(picture).size[::-1]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff"])
@pytest.mark.parametrize(("orientation", "size"), [(1, WIDE), (3, WIDE), (5, TALL), (8, TALL)])
def test_a_picture_is_measured_upright(tmp_path, suffix, orientation, size):
    path = write(tmp_path / f"a.{suffix}", exif=exif(orientation))
    assert size_of(path) == size_when_drawn(path) == size


def test_an_unknown_orientation_turns_nothing(tmp_path):
    path = write(tmp_path / "a.jpg", exif=exif(9))
    assert size_of(path) == size_when_drawn(path) == WIDE


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (b"eXIf", exif(6).removeprefix(b"Exif\0\0")),
        (b"tEXt", b"Raw profile type exif\0\nexif\n32\n" + exif(6).hex().encode()),
        (b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="6"/>'),
    ],
    ids=["exif", "exif as text", "xmp"],
)
def test_an_orientation_after_a_pngs_pixels_counts(tmp_path, kind, data):
    path = write_with_late_chunk(tmp_path / "a.png", kind, data)
    assert size_of(path) == size_when_drawn(path) == TALL


def test_an_ordinary_png_is_not_decoded(tmp_path, monkeypatch):
    paths = [
        write(tmp_path / "plain.png"),
        write(tmp_path / "early.png", exif=exif(6)),
        write_with_late_chunk(tmp_path / "dated.png", b"tEXt", b"date:create\0today"),
    ]
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda _: pytest.fail("It was decoded."))
    assert list(map(size_of, paths)) == [WIDE, TALL, WIDE]


def test_each_fault_of_a_picture_has_its_own_cure(tmp_path, monkeypatch):
    with pytest.raises(PictureError, match=r"^image: .*absent\.png is not a file.*image=photo\.png"):
        size_of(str(tmp_path / "absent.png"))
    (text := tmp_path / "text.png").write_text("words")
    with pytest.raises(PictureError, match="Save it as a PNG"):
        size_of(str(text))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(PictureError, match="Scale it down"):
        size_of(write(tmp_path / "large.png"))
