"""The training run of `caffe train`: executor selection, a progress bar and signal handlers."""

import signal
from collections.abc import Mapping

from tqdm import tqdm

from caffe.errors import CaffeError, add_error_location
from caffe.formats.prototxt import read_directive
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.distributed import solver_rank
from caffe.solvers.solver import Solver
from caffe.system import runtime
from caffe.system.atomic_write import StrPath
from caffe.system.log import logger
from caffe.system.signals import get_signals, handle_signals

DEFAULT_SIGNAL_EFFECTS = {"SIGINT": "stop", "SIGHUP": "snapshot", "SIGTERM": "snapshot_and_stop"}


def run_solver(
    solver: Solver,
    solver_path: StrPath,
    *,
    snapshot: StrPath | None = None,
    precision: str | None = None,
    executor: str | None = None,
    deterministic: bool = False,
    signal_effects: Mapping[str, str] = DEFAULT_SIGNAL_EFFECTS,
) -> None:
    """Train `solver`, which was built from `solver_path`, on the current device, optionally resuming from `snapshot`.

    This sets PyTorch's process-wide kernel options.

    Parameters
    ----------
    solver : Solver
    solver_path : str or path-like
        Solver prototxt, from which the `# precision:` directive is read.
    snapshot : str or path-like, optional
        Solverstate to resume from.
    precision, executor : str, optional
        As in `Solver.use_fast_executor`; `executor` may also be "inspect". They default to the values of the resumed
        run, and then to those of the solver file.
    deterministic : bool
        Use deterministic kernels. A resumed run that used them continues to.
    signal_effects : mapping of str to str
        Maps a signal name to "stop", "snapshot", "snapshot_and_stop" or "none". Signals that the platform does not
        define are ignored.

    Raises
    ------
    CaffeError
        If `precision` is invalid for the executor, `snapshot` cannot be restored, or training fails.
    """

    def set_request_flags(signal_number: signal.Signals) -> None:
        solver.stop_requested |= signal_effects[signal_number.name] in ("stop", "snapshot_and_stop")
        solver.snapshot_requested |= signal_effects[signal_number.name] in ("snapshot", "snapshot_and_stop")

    resumed = solver.restore(snapshot) if snapshot else pb.Continuation()
    runtime.configure_kernels(deterministic or resumed.deterministic)
    _configure_executor(solver, solver_path, precision, executor, resumed)
    is_hidden = None if solver_rank() == 0 else True  # None hides the bar unless stderr is a terminal
    progress = tqdm(total=solver.param.max_iter, initial=solver.iter, unit="iter", leave=False, disable=is_hidden)
    solver.report_progress = progress.update
    logger.info("Starting Optimization")
    with progress, handle_signals(get_signals(*signal_effects), set_request_flags):
        solver.solve()


def _configure_executor(
    solver: Solver, solver_path: StrPath, precision: str | None, executor: str | None, resumed: pb.Continuation
) -> None:
    device = runtime.get_current_device()
    executor = executor or ("inspect" if solver.param.debug_info else resumed.executor) or "auto"
    if executor == "auto" and device == runtime.CPU:
        executor = "fast"
    if executor == "inspect":
        if precision not in (None, "float32"):
            raise CaffeError(f"precision is {precision!r}; expected float32 with the inspecting executor or debug_info")
        logger.info(f"Executor: inspect. Precision: float32. Device: {device}.")
        return
    if not precision:
        precision = resumed.precision or read_directive(solver_path, "precision") or "float32"
        if precision == "bfloat16":
            precision = "auto"  # bfloat16 again, unless this machine lacks it
    with add_error_location(solver_path):
        precision = solver.use_fast_executor(precision, executor)
    weights_note = "" if precision == "float32" else " with float32 weights"
    logger.info(f"Executor: {executor}. Precision: {precision}{weights_note}. Device: {device}.")
