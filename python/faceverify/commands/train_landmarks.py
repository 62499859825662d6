"""Train the landmark detector on scenes that are composed from portraits.

A teacher detector labels the portraits. The scenes are cached in OUT/scenes (60 kB each), and a rerun that changes only
--iterations or --batch-size reuses them. The model is written to OUT/model; an earlier model with different data
or options is archived in OUT/earlier-N. An interrupted run resumes when the command is repeated.
"""

import argparse
from pathlib import Path

from faceverify.commands.common.options import add_exclude_argument, add_seed_argument, build_range_parser
from faceverify.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parse_count = build_range_parser(int, 1, 10_000_000)
    add("--faces", type=Path, required=True, metavar="PATH", help="CelebA, or other portraits that prepare_data reads")
    add("--teacher", type=Path, required=True, metavar="PATH", help="a YuNet ONNX file or a landmark model's directory")
    add("--backgrounds", type=Path, metavar="DIR", help="images without faces, as backgrounds and negatives")
    initial_help = "a model directory to fine-tune; with --backgrounds, also on its false detections in them"
    add("--initial-model", type=Path, metavar="DIR", help=initial_help)
    add("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    add_exclude_argument(parser, "identity labels to omit, besides those CelebA shares with LFW and CFP", "FILE")
    add("--max-images", type=parse_count, metavar="N", help="portraits to label (default: all)")
    add("--scenes", type=parse_count, default=200_000, metavar="N", help="scenes to compose (default: %(default)s)")
    add("--iterations", type=parse_count, default=10_000, metavar="N", help="solver iterations (default: %(default)s)")
    add("--batch-size", type=build_range_parser(int, 2, 4096), default=256, metavar="N", help="default: %(default)s")
    add_seed_argument(parser, "random seed")
    add("--executor", choices=("auto", "fast", "captured", "compiled"), default="auto", help="as in `caffe train`")
    add("--prepare-only", action="store_true", help="stop when the scenes are written")


def run(args: argparse.Namespace) -> None:
    import cv2

    from caffe.system.memory import translate_allocation_errors
    from caffe.system.runtime import configure_process
    from faceverify.datasets.training_sets.formats import open_dataset
    from faceverify.detector_training.landmarks import pipeline
    from faceverify.detector_training.landmarks.dataset import DatasetConfig

    if args.initial_model and not args.initial_model.is_dir():
        raise InputError(
            f"--initial-model {args.initial_model} is not a directory; expected OUT/model of an earlier run"
        )
    cv2.setNumThreads(1)  # parallelism is across images
    pipeline.check_output_directory(args.out)
    source = open_dataset(args.faces)
    image_indices = pipeline.select_images(source, args.exclude, args.max_images)
    config = DatasetConfig(
        source,
        image_indices,
        teacher_path=args.teacher,
        scene_count=args.scenes,
        seed=args.seed,
        background_paths=pipeline.select_backgrounds(args.backgrounds) if args.backgrounds else [],
        initial_model=args.initial_model,
    )
    metadata = pipeline.prepare_scenes(config, args.out)
    images = f"{metadata['image_count']:,} images of {metadata['identity_count']:,} identities"
    portraits = f"{metadata['labelled_image_count']:,} labelled portraits"
    print(f"{metadata['scene_count']:,} scenes from {portraits}, of {images}", flush=True)
    if not args.prepare_only:
        configure_process()
        with translate_allocation_errors():
            model_directory = pipeline.train_landmark_model(
                config, args.out, args.iterations, args.batch_size, args.executor
            )
        print(f"Wrote {model_directory}")
