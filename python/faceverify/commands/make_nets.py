"""Write the solver, train_val and deploy prototxts of both papers' nets and of the extended nets.

The defaults give the checked-in prototxts. They read data/train_lmdb and data/val_lmdb, relative to Caffe's working
directory. For prototxts sized to a data set, use prepare_data. The size options apply to VGG and CB-VGG; mine_pairs
sizes the Siamese nets.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from caffe.system.atomic_write import atomic_files
from faceverify.commands.common.options import add_shape_arguments, build_range_parser
from faceverify.config import NetShape, Preprocessing
from faceverify.errors import InputError
from faceverify.models.schedule import Schedule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default="prototxt", help="output directory (default: %(default)s)")
    add_shape_arguments(parser)
    for flag, parse_value, default, description in (
        ("--classes", build_range_parser(int, 2, 10_000_000), NetShape.classes, "number of identities"),
        ("--batch-size", build_range_parser(int, 1, 65_536), Schedule.batch_size, "images per batch"),
    ):
        add(flag, type=parse_value, default=default, help=f"{description} (default: %(default)s)")
    add("--force", action="store_true", help="replace prototxts that differ from the new ones")


def run(args: argparse.Namespace) -> None:
    from faceverify.models import compact, improved_cbvgg, vgg
    from faceverify.models.builder import TrainingDirectories
    from faceverify.models.siamese import generate_checked_in_prototxts

    shape = NetShape(args.width, args.fc, args.input_size, args.classes)
    schedule = Schedule(batch_size=args.batch_size, test_batch_size=args.batch_size)
    vgg_config = vgg.VggConfig(shape, Preprocessing.for_input(args.input_size), schedule, TrainingDirectories(args.out))
    texts = {args.out / name: text for name, text in vgg.generate_prototxts(vgg_config).items()}
    improved_config = replace(vgg_config, directories=TrainingDirectories(args.out / "extended"))
    improved_texts = improved_cbvgg.generate_prototxts(improved_config)
    texts |= {improved_config.directories.nets / name: text for name, text in improved_texts.items()}
    texts |= generate_checked_in_prototxts(args.out)
    unaligned_directories = replace(compact.DEFAULT_DIRECTORIES, nets=args.out / "extended")
    aligned_directories = TrainingDirectories(
        args.out / "extended/aligned", Path("data/aligned"), Path("snapshots/aligned")
    )
    for config in (
        compact.CompactConfig(directories=unaligned_directories),
        compact.create_packaged_config(aligned_directories),
    ):
        texts |= {config.directories.nets / name: text for name, text in compact.generate_prototxts(config).items()}
    for path, text in texts.items():
        if not args.force and path.exists() and path.read_text(encoding="utf-8", errors="replace") != text:
            raise InputError(f"{path} exists and differs from the generated text; pass another --out, or --force")
    texts_by_name = {path.relative_to(args.out).as_posix(): text for path, text in texts.items()}
    with atomic_files(args.out, texts_by_name) as directory:
        for name, text in texts_by_name.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8")
    print(*texts, sep="\n")
