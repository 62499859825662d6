"""The demo's steps from faces to scores. Each is a command, which is printed and then run in a child process."""

import math
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from caffe.formats.upgrade import read_solver
from faceverify.backends.training_log import TrainingLog
from faceverify.config import VALIDATION_FRACTION
from faceverify.datasets.demo.dataset import TEST, TRAIN, DemoDataset
from faceverify.errors import InputError
from faceverify.models.builder import get_prototxt_name

SMALL_NET_FLAGS = ("--input-size", 32, "--width", 0.125, "--fc", 256)
BATCH_SIZE = 32


def run_demo_steps(dataset: DemoDataset, run_directory: Path, iteration_count: int, seed: int) -> None:
    """Prepare `dataset`, train for about `iteration_count` batches, extract features and score them.

    The outputs are written to `run_directory`. `seed` is the random seed of training and pair sampling.
    """
    net_directory, features_path = run_directory / "net", run_directory / "features.npz"
    solver, deploy = (net_directory / get_prototxt_name("cbvgg", role) for role in ("solver", "deploy"))
    train_directory, test_directory = dataset.directory / TRAIN, dataset.directory / TEST

    print("\n[2/5] Write the LMDBs, and a small CB-VGG sized to them")
    epoch_size = dataset.train_image_count - math.ceil(dataset.train_image_count * VALIDATION_FRACTION)
    epochs = iteration_count * BATCH_SIZE / epoch_size
    flags = (*SMALL_NET_FLAGS, "--batch-size", BATCH_SIZE, "--epochs", f"{epochs:.4g}", "--seed", seed)
    detector_flags = ("--detector", "none") if dataset.has_cfp_layout else ()  # synthetic faces fill their images
    _run_command("prepare_data", train_directory, "--out", net_directory, *detector_flags, *flags)

    print(f"\n[3/5] Train from scratch. The loss at chance level is {math.log(dataset.train_identity_count):.2f}")
    weights = _run_training(solver, run_directory / "train.log")

    print("\n[4/5] Extract fc6 and fc7 of the test identities")
    model_flags = ("--model", deploy, "--weights", weights)
    _run_command("extract_features", *model_flags, "--images", test_directory, "--out", features_path)

    print(f"\n[5/5] Fuse, fit PCA and LMNN, and score. Chance is 50%\n{dataset.describe()}")
    protocol = ("eval_cfp",) if dataset.has_cfp_layout else ("eval_pairs", "--seed", seed)
    _run_command(*protocol, "--data", test_directory, "--features", features_path, "--out", run_directory / "scores")


def _run_command(*arguments: object) -> None:
    with _start_process(("faceverify", *arguments), log_path=None) as process:
        if process.wait():
            raise InputError(f"faceverify {arguments[0]} failed with status {process.returncode}")


def _run_training(solver: Path, log_path: Path) -> Path:
    """Run `caffe train` on `solver`, and return the path of the final caffemodel.

    The log is written to `log_path`, and one progress line is printed per validation pass.
    """
    iteration_count = read_solver(solver).max_iter
    log = TrainingLog()
    line = ""
    with (
        log_path.open("w", buffering=1, encoding="utf-8") as file,
        _start_process(("caffe", "train", "-solver", solver), log_path) as process,
    ):
        for line in process.stderr or ():
            file.write(line)
            log.parse_line(line)
            if accuracies := log.val_accuracy:
                iteration, accuracy = accuracies.popitem()
                loss = next(reversed(log.train_loss.values()), math.nan)
                progress = f"{iteration:>7,} of {iteration_count:,} batches"
                print(f"{progress}: loss {loss:.2f}, validation accuracy {accuracy:.0%}", flush=True)
    if process.returncode:
        raise InputError(f"caffe train failed with status {process.returncode}; {log_path} ends:\n{line.strip()}")
    return solver.parent / "snapshots" / f"cbvgg_iter_{iteration_count}.caffemodel"


@contextmanager
def _start_process(arguments: Sequence[object], log_path: Path | None) -> Iterator[subprocess.Popen[str]]:
    """Print and start the command `arguments`, and yield its process.

    Its stderr is piped if `log_path` is set. An exception inside the context terminates the process.
    """
    command = list(map(str, arguments))
    redirection = f" 2> {shlex.quote(str(log_path))}" if log_path else ""
    print(f"$ {shlex.join(command)}{redirection}", flush=True)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", *command],  # -P ignores a directory named caffe in the working directory
        # Such short steps gain little from threads, and stall if there are more threads than idle cores.
        env={"OMP_NUM_THREADS": "1", **os.environ},
        stderr=subprocess.PIPE if log_path else None,
        errors="replace",
    ) as process:
        try:
            yield process
        except BaseException:
            process.terminate()
            process.communicate()
            raise
