"""Train a net from a solver file, on this project's Caffe or on BVLC's.

Ctrl-C saves a snapshot and stops. For Caffe's other flags, such as several GPUs, use `caffe train`.
"""

import argparse
from contextlib import suppress
from pathlib import Path

from faceverify.commands.common.options import add_backend_arguments, create_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--solver", type=Path, required=True, help="solver prototxt")
    initial_state = parser.add_mutually_exclusive_group()
    initial_state.add_argument("--weights", help="comma-separated caffemodels to fine-tune")
    initial_state.add_argument("--snapshot", type=Path, help="solverstate to resume from, written by either backend")
    precision_help = "auto lets the engine use bfloat16 where the hardware has it (default: as in the solver file)"
    parser.add_argument("--precision", choices=("float32", "auto"), help=precision_help)
    add_backend_arguments(parser, default_gpu="as in the solver file")


def run(args: argparse.Namespace) -> None:
    from faceverify.backends.trainer import TrainingInterrupted, train_model

    backend = create_backend(args)
    if not backend.bvlc:
        from caffe.system.runtime import configure_process

        configure_process()
    with suppress(TrainingInterrupted):  # like `caffe train`, exit with status 0 after the snapshot
        train_model(args.solver, backend, weights=args.weights, snapshot=args.snapshot, precision=args.precision)
