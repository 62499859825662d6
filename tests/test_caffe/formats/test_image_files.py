"""Image files of every sample type, JPEGs without an end marker, and oversized images."""

import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import caffe
from caffe.commands import convert_imageset
from caffe.errors import CaffeError
from caffe.formats.database import open_database
from caffe.formats.images import decode_image, read_image
from faceverify import images
from faceverify.errors import InputError
from support.bvlc import run_bvlc
from support.bvlc_comparison import assert_same_as_bvlc

JPEG_OPTIONS = [
    {},
    {"progressive": True},
    {"restart_marker_blocks": 2},
    {"progressive": True, "restart_marker_blocks": 3},
    {"quality": 100, "subsampling": 0, "optimize": True},
]


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_jpeg(mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 35, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


def create_samples(dtype, shape):
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return random.uniform(-0.5, 1.5, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def load_images(paths):
    cases = [(path, True) for path in paths]
    cases += [(path, False) for path in paths if "float16" not in path]  # BVLC would round the luminance to float16
    return {str(case): caffe.io.load_image(*case) for case in cases}


def test_load_image_matches_bvlc_for_all_tiff_sample_types(bvlc_prefix):
    for dtype in ("uint8", "uint16", "uint32", "int8", "int16", "int32", "float16", "float32", "float64"):
        tifffile.imwrite(f"{dtype}_grey.tif", create_samples(dtype, (9, 7)), byteorder=">")
        tifffile.imwrite(f"{dtype}_rgb.tif", create_samples(dtype, (9, 7, 3)), photometric="rgb", compression="zlib")
        tifffile.imwrite(f"{dtype}_rgba.tif", create_samples(dtype, (9, 7, 4)), photometric="rgb")
        planes = create_samples(dtype, (3, 9, 7))
        tifffile.imwrite(f"{dtype}_planar.tif", planes, photometric="rgb", planarconfig="separate")
    for dtype in ("uint16", "float32"):
        cv2.imwrite(f"{dtype}_lzw.tif", create_samples(dtype, (9, 7, 3)), [cv2.IMWRITE_TIFF_COMPRESSION, 5, 317, 1])
    cv2.imwrite("uint16.png", create_samples("uint16", (9, 7, 3)))
    assert_same_as_bvlc(bvlc_prefix, load_images, sorted(map(str, Path().iterdir())))


def test_convert_imageset_matches_bvlc_for_jpeg_without_end_marker(bvlc_prefix):
    for index, options in enumerate(JPEG_OPTIONS):  # grey, as BVLC's libjpeg upsamples colour differently
        Path(f"{index}.jpg").write_bytes(encode_jpeg("L", **options)[:-2])
    Path("list").write_text("".join(f"{index}.jpg 0\n" for index in range(len(JPEG_OPTIONS))))
    run_bvlc(bvlc_prefix, "convert_imageset", "./", "list", "expected")
    convert_imageset.main(["./", "list", "actual"])
    assert len(open_database("actual")) == len(JPEG_OPTIONS)
    assert list(open_database("actual").iterate_records()) == list(open_database("expected").iterate_records())


@pytest.mark.parametrize("read", [lambda path: read_image(path, True), images.read_image, caffe.io.load_image])
@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_image_readers_decode_jpeg_without_end_marker(read, options):
    content = encode_jpeg(**options)
    Path("complete.jpg").write_bytes(content)
    for missing_count in (1, 2):
        Path("unterminated.jpg").write_bytes(content[:-missing_count])
        np.testing.assert_array_equal(read("unterminated.jpg"), read("complete.jpg"))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_decode_image_rejects_truncated_jpeg_or_decodes_it_exactly(options):
    content = encode_jpeg(**options)
    expected = decode_image(content, True)
    for length in range(len(content) - 2):
        try:
            actual = decode_image(content[:length], True)
        except CaffeError:
            continue
        np.testing.assert_array_equal(actual, expected, f"{length} of {len(content)} bytes")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_load_image_rejects_truncated_float_tiff(compression):
    tifffile.imwrite("complete.tif", create_samples("float32", (9, 7)), compression=compression)
    content = Path("complete.tif").read_bytes()
    for length in range(0, len(content) - 4, 11):  # Deflate's last four bytes are a checksum
        with pytest.raises(OSError):
            caffe.io.load_image(io.BytesIO(content[:length]))


def encode_oversized_header(suffix):
    """Return a small image in the format `suffix`, whose header declares 30,000 x 30,000 pixels."""
    if suffix == "tif":
        tifffile.imwrite("small.tif", np.zeros((123, 123, 3), np.float32), photometric="rgb")
        return Path("small.tif").read_bytes().replace(struct.pack("<I", 123), struct.pack("<I", 30_000))
    content = cv2.imencode(f".{suffix}", np.zeros((123, 123), np.uint8))[1].tobytes()
    if suffix == "jpg":
        return content.replace(struct.pack(">HH", 123, 123), struct.pack(">HH", 30_000, 30_000))
    if suffix == "bmp":
        return content.replace(struct.pack("<II", 123, 123), struct.pack("<II", 30_000, 30_000))
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif"])
def test_image_readers_reject_oversized_image_header(suffix, capsys):
    name = f"huge.{suffix}"
    message = "over the limit of 120 million pixels"
    Path(name).write_bytes(encode_oversized_header(suffix))
    Path("list").write_text(f"{name} 0\n")
    Path("net.prototxt").write_text("""layer { name: "data" type: "ImageData" top: "data" top: "label"
        image_data_param { source: "list" batch_size: 1 } }""")
    with pytest.raises(CaffeError, match=message):
        caffe.Net("net.prototxt", caffe.TEST)
    with pytest.raises(OSError, match=message):
        caffe.io.load_image(name)
    with pytest.raises(InputError, match=message):
        images.read_image(name)
    with pytest.raises(SystemExit, match="none of the images"):
        convert_imageset.main(["./", "list", "db"])
    assert message in capsys.readouterr().err
