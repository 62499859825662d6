"""Decoding an image of any sample type to float32, with the scaling of scikit-image 0.15, which pycaffe uses."""

import io

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from caffe.errors import CaffeError
from caffe.formats import jpeg
from caffe.formats.image_headers import TIFF_SIGNATURES, require_pixel_limit

_TIFF_BUILT_IN_COMPRESSIONS = (1, 8, 32773, 32946)  # none, Deflate, PackBits; tifffile needs imagecodecs for others
_TIFF_FLOAT_PREDICTOR = 3


def decode_float_image(content: bytes) -> np.ndarray:
    """Return float32 pixels of shape (height, width) or, in RGB order, (height, width, 3). Alpha is dropped.

    Unsigned integers are scaled to [0, 1] and signed ones to [-1, 1]. Floats are not scaled. Raises CaffeError if
    the encoded image `content` is over the pixel limit or cannot be decoded.
    """
    require_pixel_limit(content)
    samples = _decode_high_bit_depth_tiff(content) if content.startswith(TIFF_SIGNATURES) else None
    if samples is None:
        try:
            samples = _decode_with_pillow(content)
        except UnidentifiedImageError:
            raise CaffeError(f"not an image in a supported format (it starts with {content[:8]!r})") from None
        except (OSError, Image.DecompressionBombError) as error:
            raise CaffeError(f"the image cannot be decoded: {error}") from None
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    limits = np.iinfo(samples.dtype)
    if samples.dtype.kind == "u":
        return samples.astype(np.float32) / np.float32(limits.max)
    return ((2.0 * samples + 1) / (limits.max - limits.min)).astype(np.float32)


def _decode_with_pillow(content: bytes) -> np.ndarray:
    if not content.endswith(jpeg.END_MARKER) and jpeg.is_missing_only_end_marker(content):
        content += jpeg.END_MARKER
    with Image.open(io.BytesIO(content)) as image:
        if image.mode == "F":
            return np.asarray(image)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            return np.asarray(image).astype(np.uint16)
        return np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB"))


def _decode_high_bit_depth_tiff(content: bytes) -> np.ndarray | None:
    """Return the samples of the first page of the TIFF `content`, or None if they are unsigned with up to 8 bits.

    Pillow decodes the latter exactly. Raises CaffeError if `content` cannot be decoded.
    """
    import tifffile  # training, which may import this module, does not need it

    try:
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            page = file.pages.first
            if page.dtype in (np.uint8, np.bool_):
                return None
            if page.compression in _TIFF_BUILT_IN_COMPRESSIONS and page.predictor != _TIFF_FLOAT_PREDICTOR:
                samples = np.moveaxis(page.asarray(), page.axes.find("S"), -1)
            else:
                samples = _decode_compressed_tiff(content, is_planar=page.axes.startswith("S"))
    except Exception as error:  # tifffile documents no error type for a corrupt file, and raises many
        raise CaffeError(f"the TIFF cannot be decoded: {error}") from None
    if samples.ndim == 2:
        return samples
    return samples[..., :3] if samples.shape[2] >= 3 else samples[..., 0]


def _decode_compressed_tiff(content: bytes, is_planar: bool) -> np.ndarray:
    if is_planar:  # OpenCV would read separate planes as interleaved samples
        raise ValueError("it has separate planes, for which its compression is not supported; save it uncompressed")
    samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError(f"OpenCV cannot decompress its {len(content):,} bytes; it is corrupt or uses an unknown codec")
    return samples[..., 2::-1] if samples.ndim == 3 else samples
