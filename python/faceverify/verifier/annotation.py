"""Copies of images with their faces marked."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from caffe.system.atomic_write import StrPath, atomic_path
from caffe.system.output_guard import check_output
from faceverify.errors import InputError
from faceverify.images import ImageSource, convert_to_bgr
from faceverify.storage.provenance import hash_source_path
from faceverify.verifier.results import Sighting

LABELLED_COLOR, UNLABELLED_COLOR = (0, 220, 0), (200, 200, 200)
LINE_WIDTH_FRACTION, FONT_SIZE_FRACTION = 1 / 50, 1 / 6  # of a face's width
MIN_FONT_SIZE = 12
FONT_FILE = "fonts/ttf/DejaVuSans.ttf"  # in Matplotlib's data; Pillow's own font has no accented letters
SUFFIXES = (".png", ".jpg", ".jpeg")


def draw_faces(
    image: ImageSource, sightings: Sequence[Sighting], labels: Sequence[str | None] | None = None
) -> np.ndarray:
    """Draw the boxes, landmarks and labels of faces on a copy of an image.

    Parameters
    ----------
    image : path, bytes, binary file object, PIL.Image.Image or BGR ndarray
    sightings : sequence of Sighting
        Faces of `image`. Those without a box are skipped.
    labels : sequence of str or None, optional
        One per face. A face whose label is None is drawn in grey. The default numbers the faces from 1. A character
        that the font lacks, such as a Chinese one, is drawn as its Python escape sequence.

    Returns
    -------
    ndarray of shape (height, width, 3)
        uint8 BGR pixels.

    Raises
    ------
    InputError
        If `image` is unreadable, or `labels` and `sightings` differ in length.
    """
    import matplotlib
    from matplotlib.ft2font import FT2Font

    labels = [str(index + 1) for index in range(len(sightings))] if labels is None else labels
    if len(labels) != len(sightings):
        raise InputError(f"labels has {len(labels)} items; expected {len(sightings)} (one per item of sightings)")
    font_path = str(Path(matplotlib.get_data_path(), FONT_FILE))
    code_points = FT2Font(font_path).get_charmap()
    canvas = Image.fromarray(convert_to_bgr(image).copy())
    drawing = ImageDraw.Draw(canvas)
    for sighting, label in zip(sightings, labels, strict=True):
        if not sighting.box:
            continue
        x, y, width, height = sighting.box
        color = LABELLED_COLOR if label else UNLABELLED_COLOR
        line_width = max(1, round(LINE_WIDTH_FRACTION * width))
        drawing.rectangle((x, y, x + width, y + height), outline=color, width=line_width)
        for landmark in sighting.landmarks or ():
            drawing.circle(landmark, line_width, fill=color)
        font = ImageFont.truetype(font_path, max(MIN_FONT_SIZE, FONT_SIZE_FRACTION * width))
        origin = max(x, 0) + 2 * line_width, max(y, 0) + line_width
        text = "".join(
            character if ord(character) in code_points else ascii(character)[1:-1] for character in label or ""
        )
        drawing.text(origin, text, fill=color, font=font, stroke_width=1, stroke_fill=(0, 0, 0))
    return np.array(canvas)


def write_annotated_image(
    output_path: StrPath, image_path: Path, sightings: Sequence[Sighting], labels: Sequence[str | None] | None = None
) -> None:
    """Write `draw_faces` of the file `image_path` atomically to `output_path`, a PNG or JPEG file without EXIF data.

    Only an earlier annotated copy of the same file is replaced.
    """
    if Path(output_path).suffix.lower() not in SUFFIXES:
        raise InputError(f"{output_path}: an annotated image must have one of the suffixes {', '.join(SUFFIXES)}")
    comment = f"faceverify annotation of {hash_source_path(image_path)}"
    check_output(output_path, lambda path: path.is_file() and comment.encode() in path.read_bytes())
    png_chunks = PngImagePlugin.PngInfo()
    png_chunks.add_text("Comment", comment)
    pixels = cv2.cvtColor(draw_faces(image_path, sightings, labels), cv2.COLOR_BGR2RGB)
    with atomic_path(output_path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, pnginfo=png_chunks, comment=comment, quality=95)
