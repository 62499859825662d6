"""The command-line options that select and configure a model for feature extraction."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from faceverify.commands.common import options
from faceverify.config import CROP_COUNTS
from faceverify.errors import InputError

if TYPE_CHECKING:
    from faceverify.backends.feature_extractor import NetExtractor
    from faceverify.verifier.feature_extractor import VerifierExtractor


def add_extraction_arguments(parser: argparse.ArgumentParser, default_crops: int) -> None:
    """Add the model selection, preprocessing and backend options to `parser`.

    `default_crops` is the crop count for a model that specifies none.
    """
    add = parser.add_argument
    add("--model", type=Path, help="deploy prototxt")
    add("--weights", type=Path, help="caffemodel")
    add("--verifier", type=Path, metavar="DIR", help="instead of --model and --weights: a model directory from fit")
    options.add_net_arguments(parser)
    crops_help = "1 is the centre crop; 2 averages it with its mirror image; 10 adds the corner crops and their mirrors"
    crops_default = f"the model's own; {default_crops} for the papers' nets"
    add("--crops", type=int, choices=CROP_COUNTS, help=f"{crops_help} (default: {crops_default})")
    parser.set_defaults(default_crops=default_crops)
    options.add_face_arguments(parser, default="as in training")
    auto_help = "auto (the default) lets the engine use bfloat16 where the hardware has it"
    int8_help = "int8, on a CPU with VNNI, is faster still and is calibrated on a sample of the images"
    add("--precision", choices=("float32", "auto", "int8"), default="auto", help=f"{auto_help}; {int8_help}")
    options.add_backend_arguments(parser, default_gpu="a GPU if there is one")


def list_extraction_flags(args: argparse.Namespace) -> list[str]:
    """Return the flags of `add_extraction_arguments` whose values in `args` differ from their defaults."""
    parser = argparse.ArgumentParser()
    add_extraction_arguments(parser, args.default_crops)
    defaults = vars(parser.parse_args([]))
    return [f"--{name.replace('_', '-')}" for name, default in defaults.items() if getattr(args, name) != default]


def check_model_arguments(args: argparse.Namespace, alternative: str = "") -> None:
    """Raise InputError unless `args` select one model. The error lists `alternative` before the model options."""
    if args.verifier:
        allowed_flags = {"--verifier", "--gpu"}
        if args.precision == "float32":  # a verifier always uses it
            allowed_flags.add("--precision")
        if flags := [flag for flag in list_extraction_flags(args) if flag not in allowed_flags]:
            raise InputError(f"--verifier uses its stored configuration, so {', '.join(flags)} cannot apply")
    elif not (args.model and args.weights):
        actual = "only --model" if args.model else "only --weights" if args.weights else "none of them"
        raise InputError(f"expected {alternative}--model and --weights, or --verifier; got {actual}")


def get_weights_path(args: argparse.Namespace) -> Path:
    """Return the caffemodel path of `args.weights` or `args.verifier`. `args` must pass `check_model_arguments`."""
    if not args.verifier:
        return args.weights
    from faceverify.verifier.model_directory import WEIGHTS_FILE

    return args.verifier / WEIGHTS_FILE


def create_extractor(args: argparse.Namespace) -> NetExtractor | VerifierExtractor:
    """Configure the process, and return the extractor for `args` that passed `check_model_arguments`.

    Raises InputError if the model's mean, scale or embedding blob is unknown, or its input is not one image.
    """
    from caffe.system.runtime import configure_process
    from faceverify.backends.feature_extractor import NetExtractor
    from faceverify.models.model_spec import describe_model

    configure_process()
    if args.verifier:
        from faceverify.verifier import Verifier
        from faceverify.verifier.feature_extractor import VerifierExtractor

        return VerifierExtractor(Verifier.load(args.verifier, device=args.gpu), args.verifier)
    description = describe_model(args.model, args.weights, options.parse_model_options(args))
    crop_count = args.crops or description.readout.crops or args.default_crops
    return NetExtractor(description, crop_count, args.precision, options.create_backend(args))
