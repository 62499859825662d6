"""Rendering of a `Report` as HTML with embedded face images."""

import base64
import hashlib
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from faceverify.errors import InputError
from faceverify.evaluation.metrics import Roc
from faceverify.images import limit_image_size
from faceverify.report import charts
from faceverify.report.content import Report, Result
from faceverify.report.duplicates import find_duplicates
from faceverify.report.error_analysis import find_mislabelled_pairs, select_mislabelled_examples, summarize_errors
from faceverify.report.text_tables import format_percent

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
MAX_CROP_SIDE = 176
MAX_NAME_LENGTH = 120
MAX_TEXT_LENGTH = 1500
JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 90, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
ZERO_WIDTH_JOINERS = "\u200c\u200d"  # part of ordinary spelling in Persian and in Indic scripts


def render_report(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # This applies to every value, so that no field can be missed. Markup comes only from the templates.
        finalize=lambda value: value if hasattr(value, "__html__") else _sanitize_text(str(value)),
    )
    environment.filters |= {"percent": format_percent, "elide": _elide_middle, "thousands": "{:,}".format}
    environment.globals |= {"WIDTH": charts.WIDTH, "HEIGHT": charts.HEIGHT, "encode_data_url": _encode_data_url}
    images = report.photos
    crop_errors = []

    @cache
    def load_crop(name: str) -> np.ndarray | None:
        """Return the face crop of the image `name`. An unreadable image is omitted and recorded in `crop_errors`."""
        try:
            return limit_image_size(images.crop(name), MAX_CROP_SIDE) if images.crop else None
        except InputError as error:
            crop_errors.append(str(error))
            return None

    style = (TEMPLATE_DIRECTORY / "page.css").read_text(encoding="utf-8")
    return environment.get_template("page.html.jinja").render(
        report=report,
        images=images,
        analyses=[_analyze_result(result) for result in report.results],
        duplicates=find_duplicates(images, report.results, load_crop) if images.crop else None,
        load_crop=load_crop,
        crop_errors=crop_errors,
        missed_names=set(images.missed or ()),
        style=style,
        style_digest=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )


def _analyze_result(result: Result) -> dict[str, Any] | None:
    """Return the templates' errors and charts for `result`, or None unless it has genuine and impostor pairs."""
    if result.same.all() or not result.same.any():
        return None
    false_accepts, false_rejects = (summarize_errors(result, is_genuine) for is_genuine in (False, True))
    roc = Roc.from_scores(result.score, result.same)
    mislabelled = find_mislabelled_pairs(result)
    return {
        "false_accepts": false_accepts,
        "false_rejects": false_rejects,
        "mislabelled_indices": mislabelled,
        "mislabelled_examples": [] if mislabelled is None else select_mislabelled_examples(result, mislabelled),
        "histogram": charts.build_histogram_chart(result),
        "roc": charts.build_roc_chart(roc, result, false_accepts.error_rate, false_rejects.error_rate),
        "det": charts.build_det_chart(roc, result, false_accepts.error_rate, false_rejects.error_rate),
    }


def _encode_data_url(image: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(cv2.imencode(".jpg", image, JPEG_OPTIONS)[1].data).decode()


def _sanitize_text(text: str) -> str:
    """Return `text` shortened to MAX_TEXT_LENGTH, with control characters and non-UTF-8 bytes escaped."""
    return "".join(map(_escape_character, _elide_middle(text, MAX_TEXT_LENGTH)))


def _escape_character(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # a non-UTF-8 byte of a file name, decoded with surrogateescape
        return f"\\x{ord(character) - 0xDC00:02x}"
    if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") and character not in ZERO_WIDTH_JOINERS:
        return ascii(character)[1:-1]
    return character


def _elide_middle(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Return `text` shortened to about `max_length` characters by an ellipsis in the middle.

    The prefix and suffix are retained, because in a path they are the identity and the file name.
    """
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-max_length // 2 :]}"
