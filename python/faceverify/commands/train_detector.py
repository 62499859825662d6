"""Train an NPD face detector on portraits and face-free images.

A teacher cascade labels the faces. Repeating the command resumes an interrupted run, or extends a finished one if
--trees is larger. The defaults are those of the packaged cascade.
"""

import argparse
import zipfile
from pathlib import Path

from faceverify.errors import InputError

# Name -> default, minimum, maximum and help text, in the order of the fields of `TrainingConfig`.
INTEGER_OPTIONS = {
    "trees": (300, 1, 5_000, "number of trees"),
    "depth": (6, 1, 8, "maximum tree depth"),
    "positives": (200_000, 100, 10_000_000, "number of face windows"),
    "negatives": (100_000, 100, 10_000_000, "capacity of the hard-negative pool"),
    "views": (1600, 1, 10_000_000, "images mined for negatives per tree"),
    "seed": (0, 0, 2**32 - 1, "random seed"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--faces", type=Path, required=True, metavar="DIR", help="portraits, such as CelebA's img_align_celeba")
    add("--partition", type=Path, metavar="FILE", help="CelebA's list_eval_partition.txt: use only partition 0")
    add("--backgrounds", type=Path, required=True, metavar="DIR", help="images without a face")
    add("--teacher", type=Path, metavar="FILE", help="the cascade that labels the faces (default: the packaged one)")
    add("--out", type=Path, required=True, metavar="FILE", help="the output cascade; checkpoints go to FILE.work")
    for name, (default, _, _, description) in INTEGER_OPTIONS.items():
        add(f"--{name}", type=int, default=default, help=f"{description} (default: %(default)s)")
    add("--threads", type=int, help="thread count, which does not affect the result (default: all cores)")


def is_replaceable(args: argparse.Namespace, path: Path) -> bool:
    """Return whether `path` is a cascade that this command wrote, and its checkpoint directory still exists."""
    from faceverify.detection import load_cascade

    try:
        load_cascade(path)
    except InputError:
        return False
    return zipfile.is_zipfile(path) and _get_work_directory(path).is_dir()


def _get_work_directory(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.work")


def run(args: argparse.Namespace) -> None:
    from faceverify.detection import NPDDetector, save_cascade
    from faceverify.detector_training.npd.pipeline import TrainingConfig, train_cascade
    from faceverify.detector_training.npd.sampling import list_image_paths

    for name, (_, low, high, _) in INTEGER_OPTIONS.items():
        if not low <= getattr(args, name) <= high:
            raise InputError(f"--{name} must be from {low} to {high:,}, not {getattr(args, name)}")
    if args.out.is_dir():
        raise InputError(f"--out {args.out} is a directory; expected a file path")
    teacher = NPDDetector(args.teacher, threads=args.threads)
    portraits = list_image_paths(args.faces, args.partition)
    backgrounds = list_image_paths(args.backgrounds)
    work_directory = _get_work_directory(args.out)
    work_directory.mkdir(parents=True, exist_ok=True)
    config = TrainingConfig(*(getattr(args, name) for name in INTEGER_OPTIONS))
    cascade = train_cascade(portraits, backgrounds, teacher, config, work_directory)
    save_cascade(cascade, args.out)
    print(f"wrote {args.out}: {len(cascade)} trees, {len(cascade.pixels):,} splits, min_score {cascade.min_score}")
