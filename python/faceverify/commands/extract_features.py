"""Save the features of every image under a directory: fc6 and fc7 for this project's nets.

The preprocessing is that of training, which this project's models record. For another net, pass --mean and --scale.
"""

import argparse
from pathlib import Path

from caffe.system.atomic_write import atomic_path
from faceverify.commands.common import extraction
from faceverify.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--images", type=Path, required=True, metavar="DIR", help="image directory, searched recursively")
    add("--out", type=Path, required=True, metavar="F.npz", help="file for the paths and the blobs")
    extraction.add_extraction_arguments(parser, default_crops=10)


def is_replaceable(args: argparse.Namespace, path: Path) -> bool:
    from faceverify.evaluation.stored_features import is_extracted_from

    extraction.check_model_arguments(args)
    return is_extracted_from(path, extraction.get_weights_path(args), args.images)


def run(args: argparse.Namespace) -> None:
    from faceverify.images import list_images
    from faceverify.preprocessing.face_cropper import describe_faces
    from faceverify.storage.features import add_image_digests

    extraction.check_model_arguments(args)
    paths = list_images(args.images)
    if not paths:
        raise InputError(f"{args.images} has no images; expected --images to be a directory with image files")
    if args.out.is_dir():
        raise InputError(f"{args.out} is a directory; --out must be a file, such as features.npz")
    with atomic_path(args.out) as temporary_path:  # entered first, to fail early on an unwritable path
        features = extraction.create_extractor(args)(args.images, paths)
        add_image_digests(features, (args.images / path for path in paths)).save(temporary_path)
    crop_summary = describe_faces(features.provenance["face_crops"], features.provenance["several_faces"], args.out)
    print(f"Wrote {args.out}. {crop_summary}")
