"""Name the enrolled people in images, at a known rate of naming a stranger.

Each face gets one tab-separated row: known or unknown, the name, the score, the image, and the box's x, y, width and
height. The exit status is 0 if every image shows an enrolled person, 1 if one does not, and 2 for an error.
"""

import argparse
import json
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from faceverify.commands.common import decision, options
from faceverify.errors import InputError
from faceverify.storage.text_rows import format_row

if TYPE_CHECKING:
    from faceverify.gallery import Identification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", type=Path, nargs="+", metavar="IMAGE")
    add("--gallery", type=Path, required=True, metavar="PATH", help="a gallery file from `faceverify enroll`")
    options.add_far_argument(parser, default=None, default_description="the verifier's; here, of naming a stranger")
    add("--subject-only", action="store_true", help="search only for the largest central face, as for access control")
    # Not a Path, whose check before `run` would exit with the status of an unknown face.
    add("--annotate", metavar="FILE", help="write a PNG or JPEG copy of the one image, with its boxes and names")
    add("--json", action="store_true", help="print one JSON object per face")
    options.add_verifier_argument(parser, default_description="the gallery's")
    options.add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    decision.exit_with_decision("identify", partial(_identify_images, args), args.json)


def _identify_images(args: argparse.Namespace) -> int:
    """Identify the faces of the images in `args`, print the results, and return the exit status."""
    if args.annotate and len(args.images) > 1:
        raise InputError(f"--annotate takes one image, got {len(args.images)}")
    with decision.suspend_garbage_collection():
        from caffe.cpu_kernels.thread_pool import suspend_kernels
        from caffe.system.runtime import configure_process
        from faceverify.gallery import Gallery
        from faceverify.verifier import Verifier

        configure_process()
        gallery = Gallery.load(args.gallery, args.verifier and Verifier.load(args.verifier, args.device), args.device)
        image_results: Iterable[list[Identification] | InputError]
        image_results = gallery.identify_images(args.images, args.far, subject_only=args.subject_only)
        if len(args.images) == 1:
            with suspend_kernels():
                image_results = list(image_results)
    status = decision.EXIT_MATCH
    rate_descriptions = {}  # by `confirmed`
    for path, results in zip(args.images, image_results, strict=True):
        if isinstance(results, InputError):
            _print_error(path, results, args.json)
            status = decision.EXIT_ERROR
            continue
        if args.annotate:
            _annotate_image(path, results, args.annotate)
        for result in results:
            _print_result(path, result, args.json)
            rate_descriptions[result.confirmed] = result.describe_rate()
        if not any(results):
            status = max(status, decision.EXIT_NO_MATCH)
    if rate_descriptions:
        print(rate_descriptions[min(rate_descriptions)], file=sys.stderr)
    return status


def _print_result(path: Path, result: Identification, as_json: bool) -> None:
    if as_json:
        options.print_text(json.dumps({"image": str(path)} | result.to_dict()))
        return
    box = result.face.box if result.face and result.face.box else [None] * 4
    options.print_text(format_row(["known" if result else "unknown", result.name, result.score, path, *box]))


def _print_error(path: Path, error: InputError, as_json: bool) -> None:
    print(f"{decision.get_error_prefix('identify')}{error}", file=sys.stderr)
    if as_json:
        options.print_text(json.dumps({"image": str(path), "error": str(error)}))
    else:
        options.print_text(format_row(["error", None, None, path, *[None] * 4]))


def _annotate_image(path: Path, results: list[Identification], output_path: str) -> None:
    from faceverify.verifier.annotation import write_annotated_image

    sightings = [result.face for result in results if result.face]
    write_annotated_image(output_path, path, sightings, [result.name for result in results])
