"""Decide whether two images show the same person, at a known false-accept rate.

The exit status is 0 for the same person, 1 for different people and 2 for an error, such as an image with no face.
For a pair list, it is the highest status of any pair.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from faceverify.commands.common import options
from faceverify.commands.common.decision import (
    EXIT_ERROR,
    EXIT_MATCH,
    EXIT_NO_MATCH,
    exit_with_decision,
    get_error_prefix,
    suspend_garbage_collection,
)
from faceverify.commands.common.options import print_text
from faceverify.errors import InputError
from faceverify.storage.text_rows import format_row

if TYPE_CHECKING:
    from faceverify.verifier import Answer, Verifier

COMPACT_MODEL_CAVEAT = "These rates are for web images. To measure them on your own images, see `faceverify fit`."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", type=Path, nargs="*", metavar="IMAGE", help="two images")
    add("--pairs", type=Path, metavar="FILE", help="instead of two images: a list with two image paths per row")
    add("--root", type=Path, metavar="DIR", help="base directory of the list's paths (default: the list's directory)")
    options.add_verifier_argument(parser)
    options.add_far_argument(parser, default=None, default_description="1%%, or the rate passed to fit")
    add("--any-face", action="store_true", help="accept if any face of one image matches any face of the other")
    for name, ordinal in ("a", "first"), ("b", "second"):
        add(f"--box-{name}", type=options.parse_box, metavar="X,Y,W,H", help=f"the face to use in the {ordinal} image")
    # Not a Path, whose check before `run` would exit with the status of different people.
    add("--annotate", metavar="DIR", help="write copies of the two images with their faces marked")
    add("--json", action="store_true", help="print a JSON object, or for a list one object per line")
    options.add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Verify the images in `args`, and exit with status 1 for a mismatch or status 2 for any error."""
    exit_with_decision("verify", partial(_verify_images, args), args.json)


def _verify_images(args: argparse.Namespace) -> int:
    """Verify the two images or the pair list in `args`, print the results, and return the exit status."""
    if len(args.images) != (0 if args.pairs else 2):
        cause = f"expected either two images or --pairs, got {len(args.images)} image(s)"
        raise InputError(f"{cause}; pass a model directory with --verifier")
    if args.root and not args.pairs:
        raise InputError(f"--root applies only to --pairs; got --root {args.root} without --pairs")
    if args.pairs and (args.box_a or args.box_b or args.annotate):
        raise InputError("--box-a, --box-b and --annotate apply only to two images, not to --pairs")
    with suspend_garbage_collection():
        from caffe.cpu_kernels.thread_pool import suspend_kernels
        from caffe.system.runtime import configure_process
        from faceverify.verifier import FaceRegion, Verifier

        configure_process()
        verifier = Verifier.load(args.verifier, device=args.device)
        answer = None
        if not args.pairs:
            boxes = args.box_a, args.box_b
            a, b = (FaceRegion(path, box) if box else path for path, box in zip(args.images, boxes, strict=True))
            with suspend_kernels():
                (answer,) = verifier.try_pairs([(a, b)], args.far, any_face=args.any_face)
    caveats = [] if args.verifier else [COMPACT_MODEL_CAVEAT]
    if answer is None:
        from faceverify.datasets.pair_sets.pair_list import read_image_pairs

        pairs = read_image_pairs(args.pairs, args.root or args.pairs.parent)
        results = verifier.try_pairs(pairs, args.far, any_face=args.any_face)
        return _print_pair_results(pairs, results, args.json, caveats)
    if args.annotate:
        _annotate_images(verifier, args.images, answer, Path(args.annotate))
    if isinstance(answer, InputError):
        raise answer
    print_text(json.dumps(answer.to_dict()) if args.json else "\n".join([str(answer), *caveats]))
    return EXIT_MATCH if answer.same else EXIT_NO_MATCH


def _annotate_images(verifier: Verifier, paths: list[Path], result: Answer | InputError, directory: Path) -> None:
    """Write a copy of each readable image of `paths` to `directory`, with the faces that `result` compared labelled.

    If `result` is an error, every face is labelled with its box instead, for use with --box-a and --box-b.
    """
    from faceverify.verifier.annotation import write_annotated_image

    for index, (path, faces) in enumerate(zip(paths, verifier.embed_all_faces(paths, "center"), strict=True)):
        if isinstance(faces, InputError):
            continue
        sightings = [face.sighting for face in faces]
        labels: list[str | None]
        if isinstance(result, InputError):
            labels = [",".join(map(str, sighting.box or ())) for sighting in sightings]
        else:
            labels = [*[None] * len(sightings), f"{'same' if result.same else 'different'} {result.score:.2f}"]
            sightings.append(result.faces[index])
        write_annotated_image(directory / f"{'ab'[index]}-{path.stem}.png", path, sightings, labels)


def _print_pair_results(
    pairs: list[tuple[Path, Path]], results: list[Answer | InputError], as_json: bool, caveats: list[str]
) -> int:
    """Print one line for each of `pairs` and `results` on stdout, and return the exit status.

    With `as_json`, each line is a JSON object. Notes, `caveats` and errors are printed on stderr.
    """
    for (first_path, second_path), result in zip(pairs, results, strict=True):
        if as_json:
            fields = {"error": str(result)} if isinstance(result, InputError) else result.to_dict()
            print_text(json.dumps({"first": str(first_path), "second": str(second_path)} | fields))
        elif isinstance(result, InputError):
            print_text(format_row(["error", None, first_path, second_path]))
        else:
            print_text(format_row(["same" if result.same else "different", result.score, first_path, second_path]))
    answers = [result for result in results if not isinstance(result, InputError)]
    errors = [f"{get_error_prefix('verify')}{result}" for result in results if isinstance(result, InputError)]
    notes = [note for answer in answers for note in answer.notes]
    if answers:
        answer = min(answers, key=lambda answer: answer.threshold)
        summary = f"Accepted from a score of {answer.threshold:.4f}, or more for poorer or several faces."
        notes += [f"{summary} {answer.describe_threshold()}", *caveats]
    print(*dict.fromkeys(notes + errors), sep="\n", file=sys.stderr)
    return EXIT_ERROR if errors else EXIT_MATCH if all(answers) else EXIT_NO_MATCH
