"""Fit a verifier to your own images, and measure its error rates.

DIRECTORY has one subdirectory of images per identity. Fine-tuning, fusion, PCA and LMNN are tried in turn, and accepted
only if they help on held-out identities. The threshold is calibrated on identities that were not used for fitting,
so that it holds for similar-looking impostors and for degraded images.
"""

import argparse
import shlex
from pathlib import Path

from faceverify.commands.common import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="DIRECTORY", help="images, in one subdirectory per identity")
    add("--out", type=Path, required=True, metavar="DIR", help="the model directory to write, with report.html")
    options.add_far_argument(parser, default="1%", default_description="1%%")
    add("--calibrate-only", action="store_true", help="leave the embedding unchanged, and only set its thresholds")
    add("--identities", type=Path, metavar="FILE", help="use only the identities in this list, such as held-out ones")
    epochs_default = "a short run for the compact model, none for --model and --siamese, a full run for --from-scratch"
    epochs_help = f"training epochs; 0 disables fine-tuning (default: {epochs_default})"
    add("--epochs", type=options.build_range_parser(float, 0.0, 100_000.0), help=epochs_help)
    add("--no-report", dest="report", action="store_false", help="do not write report.html, which shows faces")
    options.add_seed_argument(parser, "random seed")
    options.add_device_argument(parser)

    model_group = parser.add_argument_group("initial model (default: the compact model)")
    add_exclusive = model_group.add_mutually_exclusive_group().add_argument
    add_exclusive("--from-scratch", action="store_true", help="train the compact net from random weights")
    siamese_help = "learn from pairs mined in unlabelled images; --epochs trains a contrastive net"
    add_exclusive("--siamese", action="store_true", help=siamese_help)
    add_exclusive("--model", type=Path, help="the deploy prototxt of any Caffe face model")
    model_group.add_argument("--weights", type=Path, help="its caffemodel")
    options.add_net_arguments(model_group)
    options.add_face_arguments(parser, default="as in the net's training")


def run(args: argparse.Namespace) -> None:
    options.check_optional_net_arguments(args)
    model_options = options.parse_model_options(args)
    from caffe.system.runtime import configure_process
    from faceverify.report import REPORT_FILE
    from faceverify.verifier.fitting.config import FitConfig, NetFiles
    from faceverify.verifier.fitting.pipeline import run_fit

    configure_process()
    builtin_model = "scratch" if args.from_scratch else "siamese" if args.siamese else "compact"
    config = FitConfig(
        far=args.far,
        initial_model=NetFiles(args.model, args.weights) if args.model else builtin_model,
        calibrate_only=args.calibrate_only,
        epochs=args.epochs,
        model_options=model_options,
        seed=args.seed,
        report=args.report,
        device=args.device,
        identity_list=args.identities,
    )
    options.print_text(run_fit(args.directory, args.out, config).format_summary())
    report_note = f" See {args.out / REPORT_FILE}; it shows faces, so remove it before you distribute the model."
    command = shlex.join(["faceverify", "verify", "--verifier", str(args.out), "A.jpg", "B.jpg"])
    options.print_text(f"Wrote {args.out}.{report_note if args.report else ''}\nNext: {command}")
