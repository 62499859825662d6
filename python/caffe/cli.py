"""The `caffe` command line."""

import argparse
import importlib
import os

import caffe
from caffe.commands.flags import FlagParser, parse_positive_int
from caffe.errors import exit_on_error
from caffe.system.log import configure_log
from caffe.system.output_guard import guard_outputs
from caffe.system.signals import interrupt_on_signals

DESCRIPTION = """Caffe's command line, run on PyTorch. Flags take one dash or two.

commands:
  train         train or fine-tune a model    (-solver [-weights | -snapshot])
  test          evaluate a model              (-model -weights)
  time          time a model's layers         (-model)
  export        write a model as ONNX         (-model -weights -output [-blobs])
  device_query  describe the GPUs and the CPU"""

REQUIRED_FLAGS = {
    "train": ["solver"],
    "test": ["model", "weights"],
    "time": ["model"],
    "export": ["model", "weights", "output"],
    "device_query": [],
}


def _parse_names(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(","))))


def _parse_gpu_ids(text: str) -> list[int] | str | None:
    if text in ("", "all"):
        return text or None
    ids = text.split(",")
    if not all(part.strip().isdecimal() for part in ids) or len(set(map(int, ids))) < len(ids):
        raise argparse.ArgumentTypeError(f"expected `all` or distinct GPU indices such as 0,1; got {text!r}")
    return list(map(int, ids))


def build_parser() -> FlagParser:
    """Return one parser with the flags of all subcommands, because gflags flags are global."""
    parser = FlagParser("caffe", DESCRIPTION)
    parser.add_argument("command", choices=REQUIRED_FLAGS, metavar="command")
    parser.add_flag("solver", metavar="FILE", help="the solver prototxt")
    parser.add_flag("model", metavar="FILE", help="the net prototxt")
    parser.add_flag("weights", metavar="FILE", help="a caffemodel; train takes several, separated by commas")
    parser.add_flag("snapshot", metavar="FILE", help="a solverstate to resume from")
    parser.add_flag("gpu", type=_parse_gpu_ids, metavar="IDS", help="such as 0,1 or all; batch_size is per GPU")
    parser.add_flag("iterations", type=parse_positive_int, default=50, metavar="N", help="batches (default: 50)")
    parser.add_flag("phase", choices=["TRAIN", "TEST"], help="for time (default: TRAIN) and test (default: TEST)")
    parser.add_flag("level", type=int, metavar="N", help="the net's level")
    parser.add_flag("stage", type=_parse_names, default=[], metavar="A,B", help="the net's stages")
    parser.add_flag("output", metavar="FILE", help="for export: the ONNX file to write")
    parser.add_flag("blobs", type=_parse_names, metavar="A,B", help="for export: its outputs (default: the net's)")
    effects = ["stop", "snapshot", "none"]
    parser.add_flag("sigint_effect", choices=effects, default="stop", help="Ctrl-C action (default: stop)")
    parser.add_flag("sighup_effect", choices=effects, default="snapshot", help="SIGHUP action (default: snapshot)")
    description = "auto is bfloat16 if the hardware supports it (default: float32, or the solver's `# precision:` line)"
    parser.add_flag("precision", choices=["float32", "auto"], help=description)
    description = "for train; auto (default) is fast on a CPU and captured or compiled on a GPU; inspect is pycaffe's"
    parser.add_flag("executor", choices=["auto", "fast", "captured", "compiled", "inspect"], help=description)
    parser.add_switch("deterministic", help="on a GPU, use only deterministic kernels")
    parser.add_flag("tensorboard", metavar="DIR", help="for train: also write TensorBoard events to DIR")
    parser.add_flag("log_dir", default=os.environ.get("GLOG_log_dir"), metavar="DIR", help="also log to a file in DIR")  # noqa: SIM112
    parser.add_flag("minloglevel", type=int, metavar="N", help="1 logs only warnings and errors")
    # These glog flags have no effect, as the complete log is always written to stderr.
    for name in ("logtostderr", "alsologtostderr", "colorlogtostderr"):
        parser.add_switch(name)
    for name in ("v", "stderrthreshold", "logbufsecs"):
        parser.add_flag(name, type=int, help=argparse.SUPPRESS)
    parser.add_flag("version", action="version", version=f"caffe version {caffe.__version__} (on PyTorch)")
    return parser


def main(argv: list[str] | None = None) -> None:
    """Run the `caffe` subcommand that `argv` names.

    Parameters
    ----------
    argv : list of str, optional
        The subcommand and its flags. The default is `sys.argv[1:]`.

    Raises
    ------
    SystemExit
        With status 2 for a usage error, with a message for invalid input, or with 128 plus the number of a signal.
    """
    parser = build_parser()
    args = parser.parse_flags(argv)
    for flag in REQUIRED_FLAGS[args.command]:
        if not getattr(args, flag):
            parser.exit(2, f"caffe {args.command}: error: -{flag} is required\n")
    # A solver protects its input weights and solverstate itself, by renaming its snapshots.
    inputs = [args.model, args.weights] if args.command == "export" else []
    with interrupt_on_signals(), exit_on_error(f"caffe {args.command}"), guard_outputs(inputs):
        configure_log(args.minloglevel, args.log_dir if os.environ.get("RANK", "0") == "0" else None)
        # Imported here so that -help does not spend a second importing PyTorch.
        from caffe.system.memory import translate_allocation_errors
        from caffe.system.runtime import configure_process

        configure_process()
        with translate_allocation_errors():
            importlib.import_module(f"caffe.commands.{args.command}").run(args)
