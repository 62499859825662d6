"""The images that a verifier accepts."""

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from faceverify.errors import InputError
from faceverify.images import ImageSource

type ImageLike = ImageSource | FaceRegion


@dataclass(frozen=True, eq=False)
class FaceRegion:
    """An image with the caller's box around one face. It is accepted wherever an image is.

    The box selects the face, which is then detected and cropped like any other, so that the error rates apply.

    Attributes
    ----------
    image : path, bytes, binary file object, PIL.Image.Image or ndarray
    box : sequence of float
        (x, y, width, height) in pixels, after EXIF rotation.
    """

    image: ImageSource
    box: Sequence[float]

    def __post_init__(self) -> None:
        values = list(self.box) if isinstance(self.box, Sequence | np.ndarray) else []
        is_numeric = all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values)
        if len(values) != 4 or not is_numeric or min(values[2:]) <= 1:
            raise InputError(f"box must be (x, y, width, height) in pixels, with sides above 1, not {self.box!r}")


def get_image_key(image: object) -> str | int:
    """Return a key that is equal for equal paths, and otherwise only for the same object."""
    return os.fspath(image) if isinstance(image, str | os.PathLike) else id(image)


def get_image_name(image: object, index: int) -> str:
    """Return the path of `image` or, if it has none, a name for its `index` among the images of a call."""
    source = image.image if isinstance(image, FaceRegion) else image
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"image {index + 1}"


def is_single_image(argument: object) -> bool:
    """Return whether `argument` is one image, as opposed to a list or stack of images or an array of paths."""
    if isinstance(argument, np.ndarray):
        return argument.ndim == 2 or (argument.ndim == 3 and argument.shape[2] <= 4)
    image_types = str | os.PathLike | bytes | bytearray | memoryview | Image.Image | FaceRegion
    return isinstance(argument, image_types) or hasattr(argument, "read")


def check_image_list(images: object, parameter: str) -> None:
    """Raise InputError if `images`, the value of `parameter`, is a single image."""
    if is_single_image(images):
        raise InputError(f"{parameter} must be a list of images, got one {type(images).__name__}; pass [image]")


def unpack_pair[T](pair: tuple[T, T]) -> tuple[T, ...]:
    images = () if is_single_image(pair) else tuple(pair)
    if len(images) != 2:
        actual = "a single image" if is_single_image(pair) else f"an item of length {len(images)}"
        raise InputError(f"pairs must be a list of pairs, but contains {actual}; for one pair, call verify(a, b)")
    return images
