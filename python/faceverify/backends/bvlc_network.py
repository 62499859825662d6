"""A deploy net on BVLC Caffe: the client of one long-lived bvlc_worker.py process."""

import json
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO, Any

import numpy as np

from faceverify.backends.base import Blobs, get_input_name_and_size
from faceverify.backends.bvlc_installation import LOG_TAIL_LINE_COUNT, BvlcInstallation, describe_failure
from faceverify.config import Preprocessing
from faceverify.errors import InputError
from faceverify.preprocessing.transforms import extract_test_crops, normalize_pixels

WORKER_SCRIPT = Path(__file__).with_name("bvlc_worker.py")


@contextmanager
def open_bvlc_network(
    bvlc: BvlcInstallation, model: Path, weights: Path, outputs: Sequence[str], gpu: int | None
) -> Iterator[BvlcNetwork]:
    """Yield a network whose worker process, run by `bvlc`, computes the blobs `outputs` of `model` with `weights`.

    If `gpu` is None, GPU 0 is used if it is available. The worker is terminated when the context exits.
    """
    for path in (model, weights):
        path.open("rb").close()  # an OSError is clearer than Caffe's error
    gpu = bvlc.select_gpu(gpu or 0, warn=gpu is not None)
    gpu_argument = str(-1 if gpu is None else gpu)
    command: list[str | Path] = [bvlc.python_executable, "-I", WORKER_SCRIPT, model, weights, gpu_argument, *outputs]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        worker = Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, env=bvlc.environment)
        try:
            yield BvlcNetwork(worker, log, model, outputs, gpu)
        finally:
            worker.kill()
            with suppress(BrokenPipeError), worker:  # closes the pipes, which may buffer a partial request
                worker.wait()


class BvlcNetwork:
    """A Network whose forward passes run in `worker`, which writes its stderr to `log`."""

    precision = "float32"

    def __init__(self, worker: Popen, log: IO[str], model: Path, outputs: Sequence[str], gpu: int | None) -> None:
        assert worker.stdin and worker.stdout
        self.worker = worker
        self._requests, self._replies = worker.stdin, worker.stdout
        self._log = log
        self._outputs = outputs
        self.device = "cpu" if gpu is None else f"cuda:{gpu}"
        _, self.input_size = get_input_name_and_size(model, self._read_header())

    def __call__(self, crops: np.ndarray) -> Blobs:
        batch = np.ascontiguousarray(crops.transpose(0, 3, 1, 2), np.float32)
        try:
            self._requests.write(json.dumps(batch.shape).encode() + b"\n")
            self._requests.write(batch.data)
            self._requests.flush()
        except BrokenPipeError:
            raise self._create_exit_error() from None
        return {name: self._read_array(*shape) for name, shape in zip(self._outputs, self._read_header(), strict=True)}

    def submit_batch(self, faces: np.ndarray, crop_count: int, preprocessing: Preprocessing) -> Callable[[], Blobs]:
        crops = np.concatenate([extract_test_crops(face, self.input_size, crop_count) for face in faces])
        blobs = self(normalize_pixels(crops, preprocessing))
        return lambda: {name: rows.reshape(len(faces), crop_count, -1).mean(axis=1) for name, rows in blobs.items()}

    def _read_header(self) -> Any:
        line = self._replies.readline()
        if not line.endswith(b"\n"):
            raise self._create_exit_error()
        return json.loads(line)

    def _read_array(self, row_count: int, column_count: int) -> np.ndarray:
        byte_count = 4 * row_count * column_count
        content = self._replies.read(byte_count)
        if len(content) < byte_count:
            raise self._create_exit_error()
        return np.frombuffer(content, np.float32).reshape(row_count, column_count).copy()

    def _create_exit_error(self) -> InputError:
        status = self.worker.wait()
        self._log.seek(0)
        return InputError(describe_failure(status, deque(self._log, LOG_TAIL_LINE_COUNT)))
