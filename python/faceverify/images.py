"""Listing, decoding, cropping and warping of images."""

import contextlib
import io
import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import cv2
import numpy as np
from PIL import Image, ImageOps

from caffe.formats.image_headers import MAX_BYTES, MAX_PIXELS, PIXEL_LIMIT_MESSAGE, count_file_pixels, count_pixels
from caffe.formats.images import decode_with_opencv
from caffe.system.atomic_write import StrPath
from caffe.system.input_files import InputFileError, read_input
from faceverify.errors import InputError
from faceverify.storage.image_names import has_image_suffix

type ImageSource = StrPath | bytes | bytearray | memoryview | BinaryIO | np.ndarray | Image.Image

_CHUNK_BYTES = 1 << 20
MIN_FILTER_SIGMA = 0.3  # in pixels; a narrower Gaussian has no visible effect
_UNSUPPORTED_SIGNATURES = {b"ftyphei": "HEIC", b"%PDF-": "PDF"}
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


@dataclass(frozen=True)
class SourceImage:
    """A decoded BGR image, with the metadata that its data set provides for cropping."""

    pixels: np.ndarray
    annotated_face: np.ndarray | None = None  # the region of `pixels` that the data set annotates as the face
    has_arbitrary_size: bool = False  # if true, a size equal to LFW's or CelebA's is a coincidence


def read_image(path: StrPath) -> np.ndarray:
    """Read an image file and apply its EXIF orientation.

    Parameters
    ----------
    path : str or path-like
        The file. Its format is detected from its content.

    Returns
    -------
    ndarray of shape (height, width, 3)
        The uint8 pixels in BGR order.

    Raises
    ------
    InputError
        If the file is unreadable, corrupt, in an unsupported format or over a size limit.
    """
    try:
        content = read_input(path, MAX_BYTES, "an image")
    except InputFileError as error:
        raise InputError(str(error)) from None
    except ValueError as error:  # a null character in the path
        raise InputError(f"{path!r}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return decode_image(content, path)


def decode_image(content: bytes, origin: StrPath) -> np.ndarray:
    """Decode the file `content` as `read_image` does. Error messages start with `origin`."""
    pixel_count = count_pixels(content)
    if pixel_count is None:
        for signature, format_name in _UNSUPPORTED_SIGNATURES.items():
            if signature in content[:12]:
                raise InputError(f"{origin} is a {format_name} file, which is unsupported; convert it to JPEG or PNG")
        raise InputError(f"{origin} is corrupt, or not an image in a supported format")
    if pixel_count > MAX_PIXELS:
        raise InputError(f"{origin} is {PIXEL_LIMIT_MESSAGE}: it has {pixel_count:,}")
    with contextlib.suppress(cv2.error, OSError, ValueError, RuntimeError, SyntaxError):
        if content[4:8] == b"ftyp":  # AVIF, whose rotation OpenCV ignores
            with Image.open(io.BytesIO(content), formats=["AVIF"]) as pillow_image:
                return _convert_pillow_image(pillow_image)
        image = decode_with_opencv(content, cv2.IMREAD_COLOR)
        if image is not None:
            return image
    raise InputError(f"{origin} is corrupt or truncated")


def _convert_pillow_image(image: Image.Image) -> np.ndarray:
    return cv2.cvtColor(np.asarray(ImageOps.exif_transpose(image).convert("RGB")), cv2.COLOR_RGB2BGR)


def _read_file_object(file: BinaryIO, origin: str) -> bytes:
    """Return the bytes of `file` from its position to its end. Error messages start with `origin`."""
    if isinstance(file, io.TextIOBase):
        raise InputError(f'{origin} is a file in text mode; open it with mode "rb"')
    content = io.BytesIO()
    try:
        while content.tell() <= MAX_BYTES and (chunk := file.read(_CHUNK_BYTES)):
            content.write(chunk)
    except (OSError, ValueError) as error:
        raise InputError(f"{origin} is an unreadable file object: {error}") from None
    if not content.tell():
        raise InputError(f"{origin} is a file object with no bytes left; if it has been read, call seek(0) first")
    return content.getvalue()


def convert_to_bgr(image: ImageSource, channels: str = "bgr", origin: str = "the image") -> np.ndarray:
    """Return `image` as a uint8 BGR array of shape (height, width, 3).

    `image` is a path, an image file's bytes, a binary file object, a Pillow image, or an array in the channel order
    `channels`. Error messages call bytes and file objects `origin`.
    """
    if channels not in ("bgr", "rgb"):
        raise InputError(f'channels must be "bgr" or "rgb", not {channels!r}')
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if hasattr(image, "read"):
        image = _read_file_object(cast(BinaryIO, image), origin)
    if isinstance(image, bytes | bytearray | memoryview):
        if len(image) > MAX_BYTES:
            raise InputError(f"{origin} is over the limit of {MAX_BYTES >> 20:,} MiB for an image")
        return decode_image(bytes(image), origin)
    if isinstance(image, Image.Image):
        if image.mode[0] in "IF":  # Pillow would clip these to white
            raise InputError(f"a Pillow image of mode {image.mode} has no known range; pass the file's path instead")
        try:
            image = _convert_pillow_image(image)
        except (OSError, ValueError) as error:  # Pillow decodes lazily
            raise InputError(f"{origin} is an unreadable Pillow image: {error}") from None
        channels = "bgr"
    if not isinstance(image, np.ndarray):
        expected_types = "a path, bytes, a binary file object, a NumPy array or a Pillow image"
        raise InputError(f"image must be {expected_types}, not {type(image).__name__}")
    if image.dtype != np.uint8:
        raise InputError(f"an image array of {image.dtype} has no known range; expected uint8 values from 0 to 255")
    if image.ndim < 2 or image.shape[2:] not in [(), (1,), (3,), (4,)]:
        raise InputError(f"the image array has shape {image.shape}; expected (height, width, 3) or (height, width)")
    if min(image.shape[:2]) <= 4:
        raise InputError(f"the image array has shape {image.shape}; expected (height, width, 3) with sides above 4")
    if image.shape[0] * image.shape[1] > MAX_PIXELS:
        raise InputError(f"the image array of shape {image.shape} is {PIXEL_LIMIT_MESSAGE}")
    if image.shape[2:] in [(), (1,)]:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if channels == "rgb" else np.ascontiguousarray(image[..., :3])


def crop_square(image: np.ndarray, left: int, top: int, side: int) -> np.ndarray:
    """Crop a square of `side` pixels at (`left`, `top`), replicating the border of `image` where it lies outside."""
    height, width = image.shape[:2]
    first_row, last_row = np.clip([top, top + side - 1], 0, height - 1)
    first_column, last_column = np.clip([left, left + side - 1], 0, width - 1)
    region = image[first_row : last_row + 1, first_column : last_column + 1]
    padding_y, padding_x = side - region.shape[0], side - region.shape[1]
    pad_top, pad_left = min(max(-top, 0), padding_y), min(max(-left, 0), padding_x)
    borders = pad_top, padding_y - pad_top, pad_left, padding_x - pad_left
    return cv2.copyMakeBorder(region, *borders, cv2.BORDER_REPLICATE)


def limit_image_size(image: np.ndarray, max_side: int) -> np.ndarray:
    """Downscale `image`, if necessary, so that its longer side is at most `max_side`."""
    scale = min(1, max_side / max(image.shape[:2]))
    return cv2.resize(image, [max(1, round(side * scale)) for side in image.shape[1::-1]], interpolation=cv2.INTER_AREA)


def transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Apply a (2, 3) affine `transform` to `points` of shape (..., 2)."""
    return points @ transform[:, :2].T + transform[:, 2]


def warp_image(
    image: np.ndarray, transform: np.ndarray, output_size: tuple[int, int], fill_color: Sequence[float]
) -> np.ndarray:
    """Apply a similarity `transform` to `image` without aliasing. `output_size` is (width, height)."""
    scale = math.hypot(*transform[0, :2])
    if scale < 1:
        image, transform = _filter_visible_region(image, transform, output_size, scale)
    return cv2.warpAffine(image, transform, output_size, borderValue=tuple(map(float, fill_color)))


def _filter_visible_region(
    image: np.ndarray, transform: np.ndarray, output_size: tuple[int, int], scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the low-pass filtered region of `image` that the output shows, and the transform from that region."""
    width, height = output_size
    padded_corners = np.array([(-3, -3), (width + 2, -3), (-3, height + 2), (width + 2, height + 2)])
    source_corners = transform_points(padded_corners, cv2.invertAffineTransform(transform))
    image_size = np.array(image.shape[1::-1])
    start = np.clip(source_corners.min(axis=0), 0, image_size - 1).astype(int)
    stop = np.clip(source_corners.max(axis=0) + 1, start + 1, image_size).astype(int)
    region = image[start[1] : stop[1], start[0] : stop[0]]

    # Area averaging to twice the output resolution keeps the Gaussian kernel small for any scale.
    reduced_size = np.ceil((stop - start) * min(1, 2 * scale)).astype(int)
    if scale < 0.5:
        region = cv2.resize(region, reduced_size.tolist(), interpolation=cv2.INTER_AREA)
    pixel_size = (stop - start) / reduced_size
    origin = start + (pixel_size - 1) / 2
    region_transform = np.column_stack([transform[:, :2] * pixel_size, transform_points(origin, transform)])

    # With the bilinear interpolation that follows, this has about the variance of a box filter of one output pixel.
    sigma = 0.35 * math.sqrt(max(scale, 0.5) ** -2 - 1)
    if sigma >= MIN_FILTER_SIGMA:
        region = cv2.GaussianBlur(region, (0, 0), sigma)
    return region, region_transform


def list_images(directory: StrPath) -> list[str]:
    """Return the sorted POSIX paths, relative to `directory`, of the images at any depth under it."""
    return sorted(walk_images(directory))


def has_only_top_level_images(path: Path) -> bool:
    """Return whether `path` is a directory that contains images, none of them in a subdirectory."""
    return path.is_dir() and {"/" in image for image in walk_images(path)} == {False}


def walk_images(directory: StrPath) -> Iterator[str]:
    """Yield the paths of `list_images(directory)` lazily, in an order that depends only on the file names.

    Symbolic links are followed. A directory with several paths is listed once, preferably under its real path.
    """
    if not Path(directory).is_dir():
        raise InputError(f"{directory}: {'not a' if Path(directory).exists() else 'no such'} directory")
    root = Path(directory).resolve()
    visited_directories = set(root.parents)
    queue = deque([(root, "")])
    while queue:
        subdirectory, prefix = queue.popleft()
        if subdirectory in visited_directories:
            continue
        visited_directories.add(subdirectory)
        for entry in sorted(os.scandir(subdirectory), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
                continue
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112 (a link may loop)
                if _is_image(entry):
                    yield prefix + entry.name
            elif entry.is_symlink():
                queue.append((Path(entry).resolve(), f"{prefix}{entry.name}/"))
            else:
                queue.appendleft((Path(entry), f"{prefix}{entry.name}/"))


def _is_image(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a file with an image suffix or an image header.

    The suffix alone suffices, so that corrupt images and broken links are listed and later reported.
    """
    if has_image_suffix(entry.name):
        return entry.is_symlink() or entry.is_file()
    try:
        if not entry.is_file():
            return False
        with Path(entry).open("rb") as file:
            return count_file_pixels(file) is not None
    except OSError:
        return False
