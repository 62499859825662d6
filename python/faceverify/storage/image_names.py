"""Image file suffixes. This module imports no image library."""

import re

# Lossless formats come first: a benchmark image that is absent under its published name is looked up in this order.
# HEIC is not decodable. It is listed so that such a file is reported instead of being ignored.
IMAGE_SUFFIXES = (
    *(".png", ".bmp", ".ppm", ".pgm", ".pnm", ".pbm", ".tif", ".tiff", ".webp"),
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".avif", ".gif", ".heic", ".heif"),
)
IMAGE_SUFFIX_PATTERN = re.compile(rf"(?<=[^\s*(])(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends in one of `IMAGE_SUFFIXES`, in any letter case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_alternative_names(name: str) -> list[str]:
    """Return the names that the image `name` may have in a copy that was converted to another format."""
    stem = name.rpartition(".")[0]
    return [stem + spelling for suffix in IMAGE_SUFFIXES for spelling in (suffix, suffix.upper())]
