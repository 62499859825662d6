"""Every `faceverify` command protects its inputs, and replaces its outputs atomically."""

import argparse
import errno
import importlib
import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pytest

from faceverify.cli import build_parser, main
from faceverify.commands import list_command_names
from faceverify.datasets.pair_sets.cacd import build_cacd_pairs
from faceverify.storage.features import Features
from support.experiment_data import write_experiment_data
from support.image_datasets import SMALL_NET, run_prepare_data, write_image_directory
from support.polling import wait_until

MODEL = "--model net/cbvgg_deploy.prototxt --weights weights.caffemodel --detector none"
SCORING = "--pca 0 --no-lmnn --no-report"
# Each runs in the directory of the inputs, and writes under OUT.
COMMAND_LINES = {
    "compare": "scores.npz --out OUT",
    "eval_cacd": f"--data cacd --features cacd.npz --out OUT {SCORING}",
    "eval_cfp": f"--data data/cfp {MODEL} --out OUT {SCORING}",
    "eval_gallery": "--data data/lfw/lfw --verifier verifier --out OUT",
    "eval_lfw": f"--data data/lfw {MODEL} --crops 1 --out OUT {SCORING}",
    "eval_pairs": f"--data data/lfw/lfw {MODEL} --crops 1 --out OUT {SCORING}",
    "export": "--format caffe --out OUT",
    "extract_features": f"--images data/lfw {MODEL} --crops 1 --out OUT/features.npz",
    "fit": f"data/lfw/lfw {MODEL} --calibrate-only --out OUT",
    "make_nets": "--out OUT",
    "mine_pairs": "data/train --true-pairs --detector none --input-size 16 --out OUT",
    "plot_training": "train.log --out OUT",
    "prepare_data": f"data/train --detector none {' '.join(SMALL_NET)} --out OUT",
    "reproduce": f"--data data {MODEL} --blob fc7 --out OUT-work --results OUT",
}
# These write nothing, update a file, or need a download or long training; their own test modules cover their outputs.
NOT_RUN = {
    "enroll",
    "identify",
    "benchmark",
    "demo",
    "fetch_data",
    "train",
    "train_detector",
    "train_landmarks",
    "verify",
}
COMMANDS = list_command_names()


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_experiment_data(directory / "data")
    net = run_prepare_data(directory / "data/train", directory / "net", "--detector", "none", "--epochs", "0.1")
    main(["train", "--solver", str(net / "cbvgg_solver.prototxt")])
    next(net.glob("snapshots/*.caffemodel")).rename(directory / "weights.caffemodel")
    paths = build_cacd_pairs().images
    Features(paths, {"fc7": np.random.default_rng(0).normal(size=(len(paths), 4))}).save(directory / "cacd.npz")
    (directory / "cacd").mkdir()
    with chdir(directory):
        main(["fit", *COMMAND_LINES["fit"].replace("OUT", "verifier").split(), "--no-report"])
    (directory / "train.log").write_text("Iteration 0, loss = 1\n")
    shutil.copy(Path(__file__).parents[3] / "results/compact/scores.npz", directory)
    return directory


def get_file_versions(directory):
    """Return a mapping from each file under `directory` to a value that changes if it is written or replaced."""
    files = (path for path in directory.rglob("*") if path.is_file() and ".unfinished" not in path.parts)
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def get_path_actions(command):
    subparsers = next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    parser = subparsers.choices[command]
    return parser, [action for action in parser._actions if action.type is Path]


def test_mine_pairs_leaves_no_face_crops_after_sigkill(input_directory, tmp_path):
    options = ["--detector=none", "--input-size=16", "--autoencoder-epochs=10000", f"--out={tmp_path}"]
    command = [sys.executable, "-m", "faceverify", "mine_pairs", input_directory / "data/train", *options]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() is not None or any(tmp_path.rglob("*.png")))
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: not any(tmp_path.rglob("*.png")))


def test_mine_pairs_leaves_no_face_crops_after_sigkill_during_fsync(input_directory, tmp_path):
    script = (
        "import os, signal; from faceverify import cli; from caffe.system import temporary_files; "
        "temporary_files.sync_tree = lambda path: any(path.rglob('*.png')) and os.kill(os.getpid(), signal.SIGKILL); "
        "cli.main()"
    )
    arguments = COMMAND_LINES["mine_pairs"].replace("OUT", str(tmp_path)).split()
    process = subprocess.run([sys.executable, "-c", script, "mine_pairs", *arguments], cwd=input_directory, check=False)
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: not any(tmp_path.rglob("*.png")), timeout=60)


@pytest.mark.parametrize("command", ["prepare_data", "mine_pairs"])
def test_command_archives_outputs_of_other_source(command, tmp_path):
    output_directory = tmp_path / "out"
    options = COMMAND_LINES[command].replace("OUT", str(output_directory)).split()[1:]
    first_source, second_source = (write_image_directory(tmp_path / name, [4] * 6) for name in ("first", "second"))
    main([command, str(first_source), *options])
    versions = get_file_versions(output_directory)
    for _ in range(2):
        main([command, str(second_source), *options])
    (archive_directory,) = output_directory.glob("earlier-*")
    expected = {archive_directory / path.relative_to(output_directory): version for path, version in versions.items()}
    assert get_file_versions(archive_directory) == expected
    assert str(second_source) in (output_directory / "preparation.json").read_text()


def test_eval_pairs_reruns_with_output_inside_image_directory(input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(input_directory)
    image_directory = shutil.copytree("data/lfw/lfw", tmp_path / "images")
    arguments = f"eval_pairs --data {image_directory} {MODEL} --crops 1 --out {image_directory}/out {SCORING}".split()
    main(arguments)
    metrics = (image_directory / "out/metrics.json").read_text()
    main(arguments)
    assert (image_directory / "out/metrics.json").read_text() == metrics


@pytest.mark.parametrize(
    "command_line", ["prepare_data data/train --cascade", "train_detector --faces data --backgrounds data --teacher"]
)
def test_command_rejects_pipe_or_device_as_cascade(command_line, input_directory, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", "/dev/zero"):
        command = [sys.executable, "-m", "faceverify", *command_line.split(), path, "--out", tmp_path / "out"]
        process = subprocess.run(command, cwd=input_directory, capture_output=True, text=True, timeout=120, check=False)
        assert process.returncode == 1
        assert f"{path} is a " in process.stderr


def test_terminated_demo_stops_its_child_process(input_directory, tmp_path):
    command = [sys.executable, "-m", "faceverify", "demo", "--data", input_directory / "data/train", "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: process.poll() is not None or any(tmp_path.glob("*/net")))
        finally:
            process.terminate()
        errors = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert errors.index("faceverify prepare_data: interrupted") < errors.index("faceverify demo: interrupted")


def test_command_tables_cover_all_commands():
    assert sorted([*COMMAND_LINES, *NOT_RUN]) == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_command_rejects_output_linked_to_input(command, create_link, tmp_path):
    parser, actions = get_path_actions(command)
    output_names = getattr(importlib.import_module(f"faceverify.commands.{command}"), "OUTPUT_ARGUMENTS", ("out",))
    (tmp_path / "input").write_text("input")
    create_link(tmp_path / "input", tmp_path / "output")
    names = {action.dest for action in actions}
    assert "out" in names or all(action.dest != "out" for action in parser._actions)
    for output_name in names.intersection(output_names):
        for input_name in names.difference(output_names):
            args = argparse.Namespace(**{input_name: tmp_path / "input", output_name: tmp_path / "output"})
            with pytest.raises(RuntimeError, match="is an input"):
                parser.get_default("run")(args)


@pytest.mark.parametrize("command", COMMAND_LINES)
def test_command_preserves_inputs_and_outputs_on_rerun_and_full_disk(command, input_directory, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    arguments = [command, *(word.replace("OUT", str(output_directory)) for word in COMMAND_LINES[command].split())]
    monkeypatch.chdir(input_directory)
    input_versions = get_file_versions(input_directory)
    sync_counts = []
    failing_sync = None

    def sync_file(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            sync_counts[-1] += 1
            if sync_counts[-1] == failing_sync:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def run_command():
        sync_counts.append(0)
        main(arguments)
        return get_file_versions(output_directory)

    monkeypatch.setattr(os, "fsync", sync_file)
    first_files = run_command().keys()
    earlier_versions = run_command()
    assert first_files and earlier_versions.keys() == first_files

    failing_sync = sync_counts[-1]  # the last file, when a command that writes one at a time has replaced the others
    with pytest.raises(SystemExit, match="No space left on device"):
        run_command()
    versions = get_file_versions(output_directory)
    assert versions.keys() == earlier_versions.keys()
    assert len({versions[path] == earlier_versions[path] for path in versions}) == 1
    assert not list(tmp_path.rglob(".partial-*"))

    failing_sync = None
    if input_paths := [Path(word) for word in arguments[1:] if not Path(word).is_absolute() and Path(word).exists()]:
        input_file = next(path for root in input_paths for path in (root, *root.rglob("*.jpg")) if path.is_file())
        for path in versions:
            path.unlink()
            path.symlink_to(input_file.absolute())
        with suppress(SystemExit):
            run_command()
    assert get_file_versions(input_directory) == input_versions
