"""Caffe's `extract_features` command."""

import argparse
import os

from caffe.commands.flags import DATABASE_BACKENDS, create_tool_parser, parse_positive_int
from caffe.errors import exit_on_error
from caffe.system.output_guard import guard_outputs
from caffe.system.signals import interrupt_on_signals

DESCRIPTION = """Run a net that has a data layer, and store blobs in databases, with one Datum per sample.
For the features of a directory of face images, use `faceverify extract_features`."""


def main(argv: list[str] | None = None) -> None:
    """Store the blobs of a net in databases. `argv` is the argument list, and defaults to `sys.argv[1:]`."""
    parser = create_tool_parser("extract_features", DESCRIPTION)
    parser.add_argument("weights", metavar="WEIGHTS", help="the caffemodel")
    parser.add_argument("model", metavar="MODEL", help="the net prototxt, which runs in the TEST phase")
    parser.add_argument("blobs", metavar="BLOBS", type=_split_list, help="comma-separated blob names")
    parser.add_argument("databases", metavar="DATABASES", type=_split_list, help="one new directory per blob")
    parser.add_argument("batch_count", metavar="BATCHES", type=parse_positive_int, help="the number of batches")
    parser.add_argument("backend", choices=DATABASE_BACKENDS, help="the type of the databases")
    parser.add_argument("mode", nargs="?", type=str.upper, choices=("CPU", "GPU"), default="CPU", help="default: CPU")
    parser.add_argument(
        "device_id", metavar="DEVICE_ID", nargs="?", type=_parse_device_id, default=0, help="default: 0"
    )
    args = parser.parse_flags(argv)
    distinct_count = len(set(map(os.path.realpath, args.databases)))
    if not len(args.blobs) == len(args.databases) == distinct_count:
        parser.error(f"BLOBS is {args.blobs} and DATABASES is {args.databases}; expected one distinct path per blob")
    with interrupt_on_signals(), exit_on_error(parser.prog), guard_outputs([args.weights, args.model], args.databases):
        from caffe.commands.launcher import get_gpu_ids, select_device
        from caffe.fast import FastNet
        from caffe.formats.feature_database import write_feature_databases
        from caffe.system import runtime
        from caffe.system.memory import translate_allocation_errors

        runtime.configure_process()
        select_device(get_gpu_ids([args.device_id] if args.mode == "GPU" else None))
        with translate_allocation_errors():
            net = FastNet(args.model, args.weights, args.blobs)
            if net.input_shapes:
                parser.error(
                    f"{args.model} has the inputs {list(net.input_shapes)}; expected a data layer, such as ImageData"
                )
            batches = ({name: top.numpy(force=True) for name, top in net().items()} for _ in range(args.batch_count))
            write_feature_databases(batches, dict(zip(args.databases, args.blobs, strict=True)), args.backend)


def _split_list(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty name")
    return names


def _parse_device_id(text: str) -> int:
    """Return the GPU index in `text`, which may have the prefix that BVLC's usage message shows."""
    digits = text.removeprefix("DEVICE_ID=")
    if not digits.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a GPU index, not {text!r}")
    return int(digits)


if __name__ == "__main__":
    main()
