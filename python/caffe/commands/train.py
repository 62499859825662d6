"""The `caffe train` command."""

import argparse
from contextlib import nullcontext

from caffe.commands.launcher import run_on_devices
from caffe.errors import CaffeError
from caffe.formats.tensorboard_events import write_events
from caffe.formats.upgrade import read_solver
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.distributed import solver_rank
from caffe.solvers.solver import Solver
from caffe.solvers.training import DEFAULT_SIGNAL_EFFECTS, run_solver
from caffe.system.log import logger


def run(args: argparse.Namespace) -> None:
    """Train with `args.solver` on the devices of `args.gpu`, which defaults to the solver file's device."""
    if args.snapshot and args.weights:
        raise CaffeError(f"pass -snapshot {args.snapshot} (resume) or -weights {args.weights} (fine-tune), not both")
    param = read_solver(args.solver)
    if args.gpu is None and param.HasField("solver_mode") and param.solver_mode == param.GPU:
        args.gpu = [param.device_id]
    run_on_devices(train_on_current_device, args)


def train_on_current_device(args: argparse.Namespace) -> None:
    """Build and run the solver `args.solver` in this process, on the current device."""
    param = read_solver(args.solver)
    param.train_state.MergeFrom(pb.NetState(level=args.level, stage=args.stage))
    if args.snapshot or args.weights:
        param.weights[:] = [args.weights] if args.weights else []
    effects = DEFAULT_SIGNAL_EFFECTS | {"SIGINT": args.sigint_effect, "SIGHUP": args.sighup_effect}
    options = {name: getattr(args, name) for name in ("snapshot", "precision", "executor", "deterministic")}
    solver = Solver(args.solver, param)
    has_events = args.tensorboard and solver_rank() == 0
    if has_events and not param.display:
        logger.warning("The solver's display is 0, so -tensorboard gets no training loss; set display to log it.")
    with write_events(args.tensorboard) if has_events else nullcontext():
        run_solver(solver, args.solver, signal_effects=effects, **options)
