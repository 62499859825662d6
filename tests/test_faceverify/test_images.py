import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from faceverify.errors import InputError
from faceverify.images import list_images, read_image
from support.image_datasets import write_random_image


@pytest.fixture
def source_image():
    rows, columns = np.mgrid[:48, :64]
    return Image.fromarray(np.dstack([rows * 5, columns * 3, 220 - rows - columns]).astype(np.uint8))


def assert_image_matches(path, expected, tolerance):
    image = read_image(path)
    assert image.dtype == np.uint8
    assert image.shape == (expected.height, expected.width, 3)
    assert np.abs(image[..., ::-1] - np.asarray(expected.convert("RGB"), int)).mean() <= tolerance


@pytest.mark.parametrize(
    ("format_name", "mode", "tolerance"),
    [
        *[("JPEG", mode, 2) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode, 0) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        *[("WEBP", mode, 3) for mode in ("RGB", "RGBA")],
        *[("PPM", mode, 0) for mode in ("RGB", "L")],
        *[("TIFF", mode, 1) for mode in ("RGB", "CMYK")],
        ("BMP", "RGB", 0),
    ],
)
def test_read_image_detects_format_from_content(source_image, tmp_path, format_name, mode, tolerance):
    source_image.convert(mode).save(tmp_path / "Zoë 李.JPG", format_name)
    assert_image_matches(tmp_path / "Zoë 李.JPG", source_image.convert(mode), tolerance)


@pytest.mark.parametrize("suffix", ["png", "pgm", "tif"])
def test_read_image_converts_16_bit_images(source_image, tmp_path, suffix):
    Image.fromarray(np.asarray(source_image.convert("L"), np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    assert_image_matches(tmp_path / f"a.{suffix}", source_image.convert("L"), 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(source_image, tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a.{suffix}"
    source_image.save(path, exif=exif)
    with Image.open(path) as saved:
        assert_image_matches(path, ImageOps.exif_transpose(saved), 1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "ppm", "bmp", "tif", "avif"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.95])
def test_read_image_reports_truncated_file(source_image, tmp_path, suffix, fraction):
    path = tmp_path / f"a.{suffix}"
    source_image.save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"a\.{suffix} is corrupt"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "ppm", "bmp", "tif", "gif", "avif"])
def test_read_image_returns_image_or_input_error_for_corrupt_header(source_image, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    source_image.save(path)
    original = np.frombuffer(path.read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    error_count = 0
    for _ in range(40):
        corrupted = original.copy()
        corrupted[rng.integers(0, 120, 6)] = rng.integers(0, 256, 6)
        path.write_bytes(corrupted.tobytes())
        try:
            assert read_image(path).shape[2] == 3
        except InputError as error:
            assert str(path) in str(error)
            error_count += 1
    assert error_count


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [11_000, 30_000])
def test_read_image_checks_pixel_limit_in_header(tmp_path, side):
    path = write_random_image(tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"huge\.png is over the limit of 120 million pixels"):
        read_image(path)


def test_list_images_ignores_other_files(tmp_path):
    image_names = ["B/1.PNG", "a b/é.jpeg", "a b/x/no suffix", "top.webp"]
    for name in [*image_names, "B/._1.PNG", ".hidden/1.png", "__MACOSX/B/1.png"]:
        write_random_image(tmp_path / name)
    for name in [".DS_Store", "B/Thumbs.db", "B/notes.txt", "B/corrupt.jpg"]:
        (tmp_path / name).write_text("P1 is not a picture")
    assert list_images(tmp_path) == sorted([*image_names, "B/corrupt.jpg"])


def test_list_images_follows_links_without_duplicates(tmp_path):
    root = tmp_path / "set"
    write_random_image(root / "real/deep/1.png")
    write_random_image(tmp_path / "elsewhere/2.png")
    links = {"alias": root / "real/deep", "outside": "../elsewhere", "real/up": "..", "real/top": tmp_path}
    for name, target in {**links, "self": "self", "3.png": "../elsewhere/2.png", "broken.png": "absent"}.items():
        (root / name).symlink_to(target)
    assert list_images(root) == ["3.png", "broken.png", "outside/2.png", "real/deep/1.png"]
    with pytest.raises(InputError, match=r"broken\.png: No such file"):
        read_image(root / "broken.png")
