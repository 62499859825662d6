"""Convert labelled face images to LMDBs, and write prototxts that train on them.

SOURCE is a directory with one subdirectory per identity, a Caffe list file, CelebA, an MS-Celeb TSV file or an
InsightFace train.rec. An interrupted run resumes when the command is repeated.
"""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from faceverify.commands.common import face_search, options
from faceverify.config import VALIDATION_FRACTION, NetShape, Preprocessing
from faceverify.errors import InputError
from faceverify.models.schedule import DEFAULT_EPOCHS, MIN_DEFAULT_BATCH_SIZE, MIN_DEFAULT_ITERATIONS, Schedule

if TYPE_CHECKING:
    from faceverify.models.vgg import VggConfig
    from faceverify.preparation.exclusion import Overlap

MAX_PRINTED_OVERLAPS = 5  # per reason
OVERLAP_TITLES = {"label": "By identity label", "name": "By name", "image": "By duplicate image", "face": "By face"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source_group = parser.add_mutually_exclusive_group(required=True)
    source_group.add_argument("source", nargs="?", type=Path, metavar="SOURCE", help="training set directory or file")
    source_group.add_argument("--images", type=Path, metavar="SOURCE", help="SOURCE as an option")
    add = parser.add_argument
    add("--out", type=Path, default="data", help="output directory (default: %(default)s)")
    add("--root", type=Path, metavar="DIR", help="base of a list's paths (default: its directory)")
    add("--partitions", type=options.parse_partitions, metavar="A,B", help="of CelebA (default: train,val)")
    parse_count = options.build_range_parser(int, 2, 2**31 - 1)
    add("--people", type=parse_count, metavar="N", help="identities to sample (default: all)")
    test_sets = "LFW, CFP, CACD-VS or any image directory; or those in a list of names or of SOURCE's identity labels"
    exclude_help = f"exclude the identities of these test sets, by name, duplicate image and face: {test_sets}"
    options.add_exclude_argument(parser, exclude_help)
    face_search.add_face_search_argument(parser)
    add("--names", type=Path, metavar="FILE", help="for --exclude: rows of a MID or label, and a name")
    parse_fraction = options.build_range_parser(float, 0.0, 0.5)
    fraction_help = "fraction of the images for validation; at least one image is used (default: %(default)s)"
    add("--val-share", type=parse_fraction, default=VALIDATION_FRACTION, metavar="FRACTION", help=fraction_help)
    add("--encode", choices=("jpg", "png"), help="compress the records (default: raw pixels)")
    options.add_face_arguments(parser)
    add("--five-crops", action="store_true", help="train on the paper's five crops, not random ones")
    options.add_shape_arguments(parser)
    default = f"default for the paper's nets: {DEFAULT_EPOCHS}, and at least {MIN_DEFAULT_ITERATIONS} iterations"
    add("--epochs", type=options.build_range_parser(float, 0.001, 100_000.0), help=f"training epochs ({default})")
    default = f"default: {Schedule.batch_size}, or as few as {MIN_DEFAULT_BATCH_SIZE} for short runs"
    add("--batch-size", type=options.build_range_parser(int, 1, 65_536), help=f"images per batch ({default})")
    options.add_seed_argument(parser, "seed for sampling, shuffling and training")


def run(args: argparse.Namespace) -> None:
    from faceverify.preparation.pipeline import DatasetSelection, PreparationOptions, prepare_dataset
    from faceverify.preprocessing.face_cropper import describe_faces
    from faceverify.storage.output_directory import RECORD_FILE

    if args.names and not args.exclude:
        raise InputError(f"--names {args.names} has no effect without --exclude; pass a test set to --exclude")
    source = args.source or args.images
    selection = DatasetSelection(
        source,
        args.root,
        args.partitions,
        identity_count=args.people,
        exclude=args.exclude,
        names_path=args.names,
        face_matcher=face_search.create_face_matcher(args, args.exclude),
    )
    preprocessing = Preprocessing.for_input(args.input_size)
    preparation_options = PreparationOptions(
        shape=NetShape(args.width, args.fc, args.input_size),
        preprocessing=preprocessing.apply_overrides(options.parse_face_overrides(args), args.input_size),
        five_crops=args.five_crops,
        epochs=args.epochs,
        batch_size=args.batch_size,
        seed=args.seed,
        encoding=args.encode,
        cascade=args.cascade,
        validation_fraction=args.val_share,
        landmark_model=args.landmark_model,
    )
    summary, overlaps, config = prepare_dataset(selection, args.out, preparation_options)
    record_path = args.out / RECORD_FILE
    statistics = summary.statistics
    if args.exclude:
        _print_overlaps(overlaps, record_path)
    image_counts = f"{summary.train_image_count:,} training and {summary.val_image_count:,} validation images"
    print(f"Wrote {image_counts} of {len(summary.identity_labels):,} identities to {args.out}", end="; ")
    print(f"skipped {len(statistics.skipped_names):,} unreadable.")
    print(describe_faces(statistics.crop_method_counts, statistics.multiple_face_count, record_path), end="\n\n")
    _print_next_steps(args.out, config, args.landmark_model)


def _print_overlaps(overlaps: list[Overlap], record_path: Path) -> None:
    lines = [f"Excluded test identities: {len(overlaps):,}" + (f"; {record_path} lists them." if overlaps else ".")]
    for reason, title in OVERLAP_TITLES.items():
        group = [overlap for overlap in overlaps if overlap.reason == reason]
        lines.append(f"{title}: {len(group):,}")
        lines += [f"- {entry.person}: {entry.found} is {entry.matches}" for entry in group[:MAX_PRINTED_OVERLAPS]]
    print("\n".join(lines).encode(errors="replace").decode())  # a file name may not be valid UTF-8


def _print_next_steps(directory: Path, config: VggConfig, landmark_model: Path | None) -> None:
    from faceverify.models.builder import TrainingDirectories, get_prototxt_name

    schedule = config.schedule
    solver, deploy = (directory / get_prototxt_name("cbvgg", role) for role in ("solver", "deploy"))
    weights = directory / config.directories.snapshots.name / f"cbvgg_iter_{schedule.iterations}.caffemodel"
    features_path = directory / "cbvgg_features.npz"  # named after the net: one net's features never replace another's
    arguments = ["--model", deploy, "--weights", weights, "--images", "TEST_IMAGES", "--out", features_path]
    if landmark_model:
        arguments += ["--landmark-model", landmark_model]
    print(f"Next, train CB-VGG for {schedule.iterations:,} batches of {schedule.batch_size}, and extract features.")
    print("For the baseline, replace cbvgg with vgg.")
    print("  " + shlex.join(["caffe", "train", "-solver", str(solver)]))
    print("  " + shlex.join(["faceverify", "extract_features", *map(str, arguments)]))
    print(f"The compact net is far more accurate; its solver is {directory / get_prototxt_name('compact', 'solver')}.")
    if schedule.iterations < MIN_DEFAULT_ITERATIONS:
        print(f"From scratch, these nets learn little in under {MIN_DEFAULT_ITERATIONS:,} batches; increase --epochs.")
    prefix = "The paper's full-size solver, prototxt/cbvgg_solver.prototxt,"
    if config.shape.classes > NetShape.classes:
        print(f"{prefix} has only {NetShape.classes:,} classes, too few for {config.shape.classes:,} identities.")
    elif config.shape.input_size != NetShape.input_size:
        print(f"{prefix} needs data prepared with --input-size {NetShape.input_size}.")
    elif directory.resolve() == TrainingDirectories.data.resolve():
        print(f"{prefix} also runs on these LMDBs, for {Schedule.iterations:,} iterations.")
