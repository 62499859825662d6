"""Training with BVLC Caffe's `caffe train`, and adding the data's notes and fingerprints to its snapshots."""

import glob
import logging
import shutil
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
from google.protobuf import text_format

from caffe.core.insert_splits import is_included
from caffe.errors import CaffeError
from caffe.formats import fingerprints
from caffe.formats.binary import is_hdf5
from caffe.formats.caffemodel import append_initial_weights_notes, select_resumed_notes
from caffe.formats.database import read_notes
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.settings import read_train_net
from caffe.solvers.snapshot_files import reserve_snapshot_prefix
from caffe.system.atomic_write import atomic_path, create_snapshot_directory
from caffe.system.input_files import split_path_list
from caffe.system.optional_libraries import require_libraries
from caffe.system.signals import get_signals, handle_signals
from faceverify.backends.bvlc_installation import LOG_TAIL_LINE_COUNT, BvlcInstallation, describe_failure
from faceverify.errors import InputError

logger = logging.getLogger(__name__)


def train_on_bvlc(
    bvlc: BvlcInstallation, solver_path: Path, settings: pb.SolverParameter, snapshot: Path | None, gpu: int | None
) -> int | None:
    """Train with the installation `bvlc`, and return the last iteration, or None if a signal stopped training.

    `settings`, read from `solver_path`, is adapted in place to this build. `snapshot` is a solverstate to resume from,
    and `gpu` is a GPU index, or None for the CPU. Raises InputError if BVLC Caffe fails.
    """
    if gpu is not None:
        gpu = bvlc.select_gpu(gpu)
    settings.solver_mode = settings.CPU if gpu is None else settings.GPU
    weights = ",".join(settings.weights) or None
    settings.ClearField("weights")  # BVLC Caffe 1.0 lacks this field; its -weights flag is equivalent
    if settings.snapshot or settings.snapshot_after_train:
        create_snapshot_directory(settings.snapshot_prefix)
        settings.snapshot_prefix = reserve_snapshot_prefix(settings, weights, snapshot)
    with tempfile.TemporaryDirectory() as directory, _annotate_new_snapshots(settings, weights, snapshot):
        adapted_path = Path(directory, solver_path.name)
        adapted_path.write_text(text_format.MessageToString(settings), encoding="utf-8")
        options = {"solver": adapted_path, "weights": weights, "snapshot": snapshot, "gpu": gpu}
        flags = [f"-{name}={value}" for name, value in options.items() if value is not None]
        status, log_tail = _run_caffe_train(bvlc, flags)
    if status:
        raise InputError(describe_failure(status, log_tail).replace(str(adapted_path), str(solver_path)))
    is_stopped = any("Optimization stopped early" in line for line in log_tail)
    if settings.snapshot_after_train and settings.snapshot_format != settings.HDF5:  # GLOG_minloglevel hides that line
        is_stopped |= not Path(f"{settings.snapshot_prefix}_iter_{settings.max_iter}.caffemodel").exists()
    return None if is_stopped else settings.max_iter


def _run_caffe_train(bvlc: BvlcInstallation, flags: list[str]) -> tuple[int, deque[str]]:
    """Run `caffe train` of `bvlc` with `flags`, and return its exit status and the last lines of its log.

    The log is copied to stderr as it is written.
    """
    log_tail: deque[str] = deque(maxlen=LOG_TAIL_LINE_COUNT)
    command = [str(bvlc.caffe_executable), "train", *flags]
    with (
        Popen(command, stderr=PIPE, errors="replace", env=bvlc.environment, start_new_session=True) as process,
        # Caffe writes a snapshot on SIGINT and SIGHUP, so forward them and wait for it to exit.
        handle_signals(get_signals("SIGINT", "SIGHUP", "SIGTERM"), partial(_forward_signal, process)),
    ):
        for line in process.stderr or ():
            print(line, end="", file=sys.stderr, flush=True)
            log_tail.append(line)
    return process.returncode, log_tail


def _forward_signal(process: Popen, signal_number: signal.Signals) -> None:
    """Send `signal_number` to `process`.

    SIGTERM would terminate BVLC Caffe without a snapshot, so it is sent as SIGHUP (snapshot) and SIGINT (stop).
    """
    for forwarded in get_signals("SIGHUP", "SIGINT") if signal_number == signal.SIGTERM else [signal_number]:
        process.send_signal(forwarded)


@contextmanager
def _annotate_new_snapshots(settings: pb.SolverParameter, weights: str | None, snapshot: Path | None) -> Iterator[None]:
    """Add data notes and fingerprints to the caffemodels that the solver `settings` writes inside the context.

    The metadata comes from the data layers and from the initial `weights` or the resumed `snapshot`. It is added when
    the context exits, because Caffe may rewrite a file.
    """
    existing_files = _list_caffemodels(settings)
    notes = b""
    data_fingerprints: fingerprints.Fingerprints = ()
    with suppress(CaffeError, OSError):  # BVLC Caffe reports an invalid net or invalid weights itself
        net, _ = read_train_net(settings)
        layers = [layer for layer in net.layer if is_included(layer, net.state)]
        notes = _read_source_notes(layers)
        data_fingerprints = fingerprints.read_source_fingerprints(layers)
        initial_weights = [Path(path) for path in split_path_list(weights)] if weights else []
        if snapshot:
            initial_weights = [snapshot.with_name(snapshot.name.replace(".solverstate", ".caffemodel"))]
        initial_fingerprints = map(fingerprints.read_data_fingerprints, initial_weights)
        data_fingerprints = fingerprints.merge_fingerprints(data_fingerprints, *initial_fingerprints)
        notes = reduce(select_resumed_notes if snapshot else append_initial_weights_notes, initial_weights, notes)
    has_metadata = bool(notes) or any(data_fingerprints)
    if has_metadata and settings.snapshot_format == settings.HDF5:
        require_libraries("snapshot_format: HDF5", "h5py")
    try:
        yield
    finally:
        for _, file in sorted(_list_caffemodels(settings) - existing_files, reverse=True) if has_metadata else ():
            try:
                _add_metadata(file, notes, data_fingerprints)
            except OSError as error:
                logger.warning(f"Could not add the LMDB's notes to {file}; use it with its own deploy net: {error}")


def _read_source_notes(layers: list[pb.LayerParameter]) -> bytes:
    for layer in layers:
        if layer.type == "Data" and (notes := read_notes(Path(layer.data_param.source))):
            return notes
        if layer.type == "ImageData" and (notes := read_notes(Path(layer.image_data_param.source).parent)):
            return notes
    return b""


def _list_caffemodels(settings: pb.SolverParameter) -> set[tuple[int, Path]]:
    """Return the modification time and path of each caffemodel under `settings.snapshot_prefix`."""
    stem = Path(f"{settings.snapshot_prefix}_iter_")
    patterns = [f"{glob.escape(stem.name)}[0-9]*.caffemodel{suffix}" for suffix in ("", ".h5")]
    files = (file for pattern in patterns for file in stem.parent.glob(pattern) if file.is_file())
    return {(file.stat().st_mtime_ns, file) for file in files}


def _add_metadata(caffemodel_path: Path, notes: bytes, data_fingerprints: fingerprints.Fingerprints) -> None:
    with atomic_path(caffemodel_path) as temporary_path:
        if is_hdf5(caffemodel_path):
            import h5py  # slow to load

            with h5py.File(shutil.copyfile(caffemodel_path, temporary_path), "r+") as model:
                model["data_notes"] = np.frombuffer(notes, np.uint8)
                fingerprints.write_hdf5_fingerprints(model, data_fingerprints)
        else:
            with caffemodel_path.open("rb") as weights, temporary_path.open("wb") as model:
                model.write(pb.NetParameter(data_notes=notes).SerializeToString())
                model.write(fingerprints.build_fingerprint_message(data_fingerprints).SerializeToString())
                shutil.copyfileobj(weights, model)
