"""Mine training pairs without identity labels, and write the lists and prototxts of the Siamese nets.

Pass two image directories, X and Y, with disjoint identities. Or pass one labelled data set, such as CelebA: its labels
split the identities and measure pair purity, and are not used to train the siamese or contrastive net.
One directory with --unlabelled is enough for the HOG net and the contrastive net.
"""

import argparse
import shlex
from pathlib import Path
from typing import Any

from caffe.system.optional_libraries import require_libraries
from faceverify.commands.common import face_search, options
from faceverify.commands.common.options import build_range_parser, parse_partitions
from faceverify.config import Preprocessing
from faceverify.errors import InputError
from faceverify.models.siamese_config import DINOV2_MODEL_ID, MAX_ITERATIONS, EncoderShape, EpochConfig, MiningConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("x", type=Path, metavar="X", help="an image directory; without Y, any labelled data set of prepare_data")
    add("y", type=Path, metavar="Y", nargs="?", help="an image directory of other identities")
    add("--unlabelled", action="store_true", help="X is the only image directory; the siamese net is not written")
    add("--out", type=Path, default="data/siamese", help="output directory (default: %(default)s)")
    add("--partitions", type=parse_partitions, metavar="A,B", help="CelebA partitions (default: train,val; also test)")
    add("--min-images", type=build_range_parser(int, 1, 10**6), metavar="N", help="minimum images per identity")
    options.add_exclude_argument(parser, description="identities to exclude, as in prepare_data")
    face_search.add_face_search_argument(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--dinov2", action="store_true", help=f"mine from whitened embeddings of {DINOV2_MODEL_ID}")
    source.add_argument("--weights", type=Path, help="mine from the embeddings of this caffemodel; requires --model")
    source.add_argument("--true-pairs", action="store_true", help="supervised control: sample pairs from the labels")
    add("--model", type=Path, help="the deploy prototxt of --weights")
    options.add_net_arguments(parser)
    parse_count = build_range_parser(int, 1, 10_000)
    parse_cosine = build_range_parser(float, -1.0, 1.0)
    for flag, parse_value, default, description in (
        ("--k", parse_count, MiningConfig.k, "positives and negatives per anchor"),
        ("--positive-threshold", parse_cosine, MiningConfig.positive_threshold, "minimum cosine of a positive pair"),
        ("--negative-threshold", parse_cosine, MiningConfig.negative_threshold, "minimum cosine of a negative pair"),
        ("--mutual-k", parse_count, MiningConfig.mutual_k, "k of the mutual neighbours for HOG and contrastive nets"),
        ("--input-size", build_range_parser(int, 16, 1024), EncoderShape.input_size, "input side, a multiple of 8"),
        ("--width", build_range_parser(float, 0.01, 8.0), EncoderShape.width, "channel count multiplier"),
        ("--fc", build_range_parser(int, 1, 65_536), EncoderShape.fc, "output size of fc6"),
        ("--epochs", parse_count, EpochConfig.epochs, "maximum epochs of the siamese net and the baseline"),
        ("--autoencoder-epochs", parse_count, EpochConfig.autoencoder_epochs, "epochs of the autoencoder"),
        ("--contrastive-epochs", parse_count, EpochConfig.contrastive_epochs, "epochs of the contrastive net"),
        ("--seed", build_range_parser(int, 0, 2**31 - 1), 0, "random seed"),
    ):
        add(flag, type=parse_value, default=default, help=f"{description} (default: %(default)s)")
    parse_limit = build_range_parser(int, 1, MAX_ITERATIONS)
    add("--max-iterations", type=parse_limit, default=MAX_ITERATIONS, metavar="N", help="iteration limit of every net")
    options.add_face_arguments(parser)
    add("--gpu", type=build_range_parser(int, 0, 127), metavar="ID", help="GPU index (default: a GPU if available)")


def run(args: argparse.Namespace) -> None:
    if args.input_size % 8:
        raise InputError(f"--input-size is {args.input_size}; expected a multiple of 8 (the encoder pools 3 times)")
    options.check_optional_net_arguments(args)
    if (args.y or args.unlabelled) and (args.partitions or args.min_images or args.true_pairs):
        raise InputError("--partitions, --min-images and --true-pairs require a labelled X, without Y or --unlabelled")
    if args.y and args.unlabelled:
        raise InputError(f"--unlabelled takes one directory, got {args.x} and {args.y}; omit it for two directories")
    if args.dinov2:
        require_libraries("--dinov2", "transformers")
    from caffe.system.runtime import configure_process
    from faceverify.models.model_spec import describe_model
    from faceverify.siamese.pipeline import ImageSelection, MiningOptions, prepare_training_directory

    configure_process()
    overrides = options.parse_face_overrides(args)
    mining_options = MiningOptions(
        shape=EncoderShape(args.width, args.fc, args.input_size),
        preprocessing=Preprocessing.for_input(args.input_size).apply_overrides(overrides, args.input_size),
        cascade=args.cascade,
        mining=MiningConfig(args.k, args.positive_threshold, args.negative_threshold, args.mutual_k),
        epochs=EpochConfig(args.epochs, args.autoencoder_epochs, args.contrastive_epochs, args.max_iterations),
        model=describe_model(args.model, args.weights, options.parse_model_options(args)) if args.model else None,
        dinov2=args.dinov2,
        true_pairs=args.true_pairs,
        seed=args.seed,
        gpu=args.gpu,
        landmark_model=args.landmark_model,
    )
    min_images = args.min_images or 1
    selection = ImageSelection(
        args.x,
        args.y,
        args.partitions,
        min_images,
        args.exclude,
        unlabelled=args.unlabelled,
        face_matcher=face_search.create_face_matcher(args, args.exclude),
    )
    record = prepare_training_directory(selection, args.out, mining_options)
    _print_summary(record, args.out)
    _print_next_steps(record["nets"], args.out)


def _print_summary(record: dict[str, Any], output_directory: Path) -> None:
    from faceverify.preprocessing.face_cropper import describe_faces
    from faceverify.storage.output_directory import RECORD_FILE

    siamese, contrastive = (record["nets"].get(net, {}) for net in ("siamese", "contrastive"))
    if siamese:
        criterion = "identity labels" if record["people"] else "directory"
        print(f"X has {record['x_images']:,} faces and Y has {record['y_images']:,}, separated by {criterion}.")
    print(describe_faces(record["face_crops"], record["several_faces"], output_directory / RECORD_FILE))
    print(
        f"Excluded: {len(record['skipped']):,} unreadable images, {len(record['copies_of_test_images']):,} duplicates "
        f"of test images, and their {record['people_left_out_for_copies']:,} identities."
    )
    if face_matches := record["matched_by_face"]:
        print(f"Also excluded: {len(face_matches):,} {'identities' if record['people'] else 'images'}, by face.")
    print(f"Supervision: {(siamese or contrastive)['supervision']}.")
    overlap_count = record.get("images_of_model_training_identities", 0)
    if overlap_count is None:
        print("Overlap was not checked: the weights of --model do not record their training identities.")
    elif overlap_count:
        print(
            f"--model was trained on the identities in {overlap_count:,} of these images, so pair purity is higher "
            "than it would be for unseen identities."
        )
    for title, pairs, max_purity in (
        ("Positives", siamese.get("positives"), siamese.get("purity_cap")),
        ("Negatives", siamese.get("negatives"), None),
        ("Mutual neighbours", contrastive.get("positives"), None),
    ):
        if pairs:
            candidates = f" of {pairs['candidates']:,} passed the threshold" if "candidates" in pairs else ""
            purity = "" if pairs["purity"] is None else f"; purity {pairs['purity']:.1%}"
            bound = "" if max_purity is None else f" If all candidates pass, the maximum purity is {max_purity:.1%}."
            print(f"{title}: {pairs['pairs']:,}{candidates}{purity}.{bound}")


def _print_next_steps(nets: dict[str, Any], directory: Path) -> None:
    def print_evaluation_command(name: str, weights: Path) -> None:
        arguments = ["--model", directory / f"nets/{name}_deploy.prototxt", "--weights", weights]
        arguments += ["--out", directory / f"{name}-lfw"]
        print(" ", shlex.join(["faceverify", "eval_lfw", "--data", "LFW", *map(str, arguments)]))

    net, *other_nets = (name for name in ("siamese", "contrastive", "siamese_baseline") if name in nets)
    introduction = "Next,"
    if (hog_weights := directory / "nets/gradients.caffemodel").exists():
        print("\nThe HOG net needs no training. Evaluate it:")
        print_evaluation_command("gradients", hog_weights)
        method = "the contrastive net" if net == "contrastive" else "the paper's method, which scored at chance for us"
        introduction = f"To try {method} (see docs/results.md),"
    alternatives = f" (or replace {net} with {' or '.join(other_nets)})" if other_nets else ""
    print(f"\n{introduction} train for up to {nets[net]['iterations']:,} iterations, and evaluate{alternatives}:")
    print(" ", shlex.join(["caffe", "train", "-solver", str(directory / f"nets/{net}_solver.prototxt")]))
    print_evaluation_command(net, directory / f"snapshots/{net}_best.caffemodel")
