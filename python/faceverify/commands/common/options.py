"""Command-line options and console output that several commands share."""

import argparse
import os
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from faceverify.backends import Backend
from faceverify.backends.bvlc_installation import INSTALLATION_HINT, BvlcInstallation
from faceverify.config import DETECTORS, FACE_CROPS, ModelOptions, NetShape, Preprocessing
from faceverify.errors import InputError

MAX_FRACTIONAL_FAR = 0.1  # a larger value is probably a percentage without its sign


def build_range_parser[N: (int, float)](number_type: type[N], minimum: N, maximum: N) -> Callable[[str], N]:
    """Return an argparse `type` that accepts a `number_type` from `minimum` to `maximum`, inclusive."""

    def parse_number(text: str) -> N:
        value = number_type(text)
        if not minimum <= value <= maximum:
            raise ArgumentTypeError(f"must be from {minimum:,} to {maximum:,}, not {text}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse shows it in errors
    return parse_number


parse_pixel_scale = build_range_parser(float, 1e-6, 1e3)


def parse_partitions(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names or not set(names) <= {"train", "val", "test"}:
        raise ArgumentTypeError(f"expected a comma-separated list of train, val and test, not {text!r}")
    return names


def parse_mean(text: str) -> tuple[float, ...]:
    """Return the B, G and R means in `text`, which has three numbers, or one number for all channels."""
    try:
        values = tuple(map(float, text.replace(",", " ").split()))
    except ValueError:
        values = ()
    if len(values) not in (1, 3):
        raise ArgumentTypeError(f"expected one number or three comma-separated numbers, not {text!r}")
    return values * 3 if len(values) == 1 else values


def parse_box(text: str) -> tuple[float, ...]:
    try:
        x, y, width, height = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected X,Y,WIDTH,HEIGHT in pixels, not {text!r}") from None
    return x, y, width, height


def add_seed_argument(parser: argparse.ArgumentParser, description: str) -> None:
    seed_parser = build_range_parser(int, 0, 2**31 - 1)
    parser.add_argument("--seed", type=seed_parser, default=0, help=f"{description} (default: 0)")


def add_exclude_argument(parser: argparse.ArgumentParser, description: str, metavar: str = "SET") -> None:
    add = parser.add_argument
    add("--exclude", type=Path, nargs="+", action="extend", default=[], metavar=metavar, help=description)


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, parse_value, default, description in (
        ("--input-size", build_range_parser(int, 32, 1024), NetShape.input_size, "side of the net's input, in pixels"),
        ("--width", build_range_parser(float, 0.01, 8.0), NetShape.width, "multiplier of convolution channel counts"),
        ("--fc", build_range_parser(int, 1, 65_536), NetShape.fc, "size of fc6 and fc7"),
    ):
        parser.add_argument(flag, type=parse_value, default=default, help=f"{description} (default: %(default)s)")


def add_backend_arguments(parser: argparse.ArgumentParser, default_gpu: str) -> None:
    add = parser.add_argument
    add("--backend", choices=("engine", "bvlc"), help="this project's Caffe, or BVLC's (default: engine)")
    add("--bvlc", metavar="PREFIX", help="BVLC Caffe's install prefix; implies --backend bvlc (default: $BVLC_CAFFE)")
    add("--gpu", type=build_range_parser(int, 0, 127), metavar="ID", help=f"GPU index (default: {default_gpu})")


def create_backend(args: argparse.Namespace) -> Backend:
    """Return the backend that `args.backend`, `args.bvlc` and `args.gpu` select.

    Raises InputError if the options conflict, or if BVLC Caffe is requested and not installed.
    """
    if args.backend == "engine" and args.bvlc:
        raise InputError(f"--bvlc {args.bvlc} cannot apply to --backend engine; pass only one of them")
    if args.backend != "bvlc" and not args.bvlc:
        return Backend(gpu=args.gpu)
    prefix = args.bvlc or os.environ.get("BVLC_CAFFE")
    if not prefix:
        raise InputError(f"--backend bvlc requires --bvlc PREFIX or BVLC_CAFFE; {INSTALLATION_HINT}")
    return Backend(BvlcInstallation(Path(prefix).expanduser().resolve()), args.gpu)


def add_face_arguments(parser: argparse.ArgumentParser, default: str = "") -> None:
    """Add the face detection and cropping options to `parser`.

    `default` is the help text for their defaults. If it is empty, the defaults of Preprocessing are shown.
    """
    add = parser.add_argument
    detector_help = "npd finds a box, landmarks five points; none uses the fixed --face-crop"
    add("--detector", choices=DETECTORS, help=f"{detector_help} (default: {default or 'npd'})")
    add(
        "--align",
        action="store_true",
        help="warp five landmarks to the standard 112x112 template, scaled to the net's input; implies --detector "
        "landmarks, and with --detector none declares that the images are already aligned",
    )
    add("--cascade", type=Path, metavar="FILE", help=f"the NPD cascade (default: {default or 'the bundled one'})")
    add("--landmark-model", type=Path, metavar="FILE", help="a YuNet file, or a model directory of train_landmarks")
    margin_help = f"ratio of the crop's side to the detected face's (default: {default or Preprocessing.margin})"
    add("--margin", type=build_range_parser(float, 0.5, 4.0), help=margin_help)
    auto_help = "auto uses CelebA's box for 178x218 images, LFW's for 250x250 images, and otherwise the full image"
    crop_help = f"a fixed box instead of the detector, or with --detector its fallback: {auto_help}"
    add("--face-crop", choices=FACE_CROPS, help=f"{crop_help} (default: {default or 'auto'})")


def parse_face_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the Preprocessing fields that the face options in `args` set, for `Preprocessing.apply_overrides`.

    Raises InputError if the options conflict.
    """
    overrides = _collect_set_options(args, "detector", "margin", "face_crop", "align")
    if args.cascade:
        overrides.setdefault("detector", "npd")
    elif args.align or args.landmark_model:
        overrides.setdefault("detector", "landmarks")
    elif args.face_crop and not args.margin:
        overrides.setdefault("detector", "none")
    detector = overrides.get("detector")
    if detector == "none" and (args.cascade or args.margin):
        flag = f"--cascade {args.cascade}" if args.cascade else f"--margin {args.margin}"
        raise InputError(f"{flag} cannot apply to --detector none")
    if args.cascade and detector != "npd":
        raise InputError(f"--cascade cannot apply to --detector {detector}; it requires --detector npd")
    if args.landmark_model and detector != "landmarks":
        raise InputError(f"--landmark-model cannot apply to --detector {detector}; it requires --detector landmarks")
    if args.align and detector == "npd":
        raise InputError("--align needs landmarks, which the NPD detector (--detector npd, --cascade) does not output")
    return overrides


def add_net_arguments(parser: argparse._ActionsContainer, include_scale: bool = True) -> None:
    """Add --blob, --mean, --rgb and, if `include_scale` is true, --scale to `parser`."""
    add = parser.add_argument
    add("--blob", metavar="NAME", help="the embedding blob (default: the net's own; else fc7, or its only output)")
    add("--mean", type=parse_mean, metavar="B,G,R", help="subtracted from pixels of 0 to 255 (default: the net's own)")
    if include_scale:
        add("--scale", type=parse_pixel_scale, metavar="S", help="then multiplies the pixels (default: the net's own)")
    add("--rgb", action="store_true", help="the net takes RGB, not Caffe's BGR; --mean stays in B,G,R order")


def check_optional_net_arguments(args: argparse.Namespace) -> None:
    """Raise InputError unless `args` has both --model and --weights, or none of them and no other net option."""
    if bool(args.model) != bool(args.weights):
        raise InputError(f"--model and --weights must be passed together; got {args.model} and {args.weights}")
    if not args.model and (names := _collect_set_options(args, "blob", "mean", "scale", "rgb")):
        raise InputError(f"got --{', --'.join(names)} without --model; these options describe the net of --model")


def parse_model_options(args: argparse.Namespace) -> ModelOptions:
    """Return the ModelOptions for the values in `args` of `add_net_arguments` and `add_face_arguments`."""
    overrides = _collect_set_options(args, "mean", "scale", "rgb") | parse_face_overrides(args)
    blobs = () if args.blob is None else (args.blob,)
    return ModelOptions(overrides, blobs, args.cascade, args.landmark_model)


def parse_far(text: str) -> float:
    """Return the false-accept rate in `text`, a fraction ("0.001") or a percentage ("0.1%"), as a fraction.

    Raises ArgumentTypeError if `text` is not a number, or is a fraction above MAX_FRACTIONAL_FAR.
    """
    try:
        rate = float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        raise ArgumentTypeError(f"expected a fraction or a percentage (0.001, 0.1%), not {text!r}") from None
    if rate > MAX_FRACTIONAL_FAR and not text.endswith("%"):
        cause = f"a fraction must be at most {MAX_FRACTIONAL_FAR}, and {text} would accept {100 * rate:g}%"
        raise ArgumentTypeError(f"{cause} of impostor pairs; did you mean {text}%?")
    return rate


def add_far_argument(parser: argparse.ArgumentParser, default: str | None, default_description: str) -> None:
    description = f"the false-accept rate, such as 0.001 or 0.1%% (default: {default_description})"
    parser.add_argument("--far", type=parse_far, default=default, metavar="RATE", help=description)


def add_verifier_argument(parser: argparse.ArgumentParser, default_description: str = "the compact model") -> None:
    description = f"a model directory from `faceverify fit` (default: {default_description})"
    parser.add_argument("--verifier", type=Path, metavar="DIR", help=description)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: auto, which is a GPU if one is usable)")


def print_text(text: str) -> None:
    """Print `text`, replacing the characters, such as those of a file name, that stdout cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, errors="replace").decode(encoding), flush=True)


def _collect_set_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name)}
