"""Outputs never replace inputs, and an interrupt, SIGKILL or a full disk leaves the previous result intact."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from caffe.system import atomic_write
from caffe.system.atomic_write import atomic_files, atomic_path, write_text
from caffe.system.output_guard import OutputError, check_output, guard_outputs, protect_inputs
from caffe.system.temporary_files import create_temporary_directory, recover_directory
from support.polling import wait_until

OLD_FILES = {"a": "old", "b": "old", "stale": "old"}
NEW_FILES = {"a": "new", "b": "new"}

# Exits without any cleanup, as SIGKILL does, after argv[3] calls that modify a directory.
CRASHING_WRITER = """
import os, sys
from pathlib import Path
import filelock
from caffe.system import atomic_write
mode, directory, remaining = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
def exit_on_event(event, _):
    global remaining
    if event in ("os.rename", "os.remove", "os.rmdir"):
        remaining -= 1
        if remaining < 0:
            os._exit(9)
if mode == "renames":
    atomic_write._exchange_paths = lambda *_: False
if mode == "files":
    writer = atomic_write.atomic_files(directory, ["a", "stale", "b"])
else:
    writer = atomic_write.atomic_path(directory)
with writer as path:
    path.mkdir(exist_ok=True)
    for name in "ab":
        (path / name).write_text("new")
    sys.addaudithook(exit_on_event)
"""

WAITING_COMMAND = """
import sys, time
from pathlib import Path
from caffe.errors import exit_on_error
from caffe.system.atomic_write import atomic_path
from caffe.system.output_guard import guard_outputs
from caffe.system.temporary_files import create_temporary_directory
from caffe.system.signals import interrupt_on_signals
directory = Path(sys.argv[1])
with interrupt_on_signals(), exit_on_error("test"), guard_outputs([]):
    with atomic_path(directory / "a") as path, create_temporary_directory(directory) as crops:
        path.write_text("new")
        (crops / "faces.bin").write_text("pixels")
        print(flush=True)
        time.sleep(60)
"""


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text)
    return directory


def read_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


@pytest.mark.parametrize("mode", ["exchange", "renames", "files"])
def test_crash_at_any_step_leaves_complete_old_or_new_output(tmp_path, mode):
    versions = []
    for step in itertools.count():
        directory = write_files(tmp_path / str(step) / "result", OLD_FILES)
        status = subprocess.run([sys.executable, "-c", CRASHING_WRITER, mode, directory, str(step)], check=False)
        assert status.returncode in (0, 9)
        assert len(set(read_files(directory).values())) <= 1
        if mode == "exchange" and sys.platform == "linux":
            assert read_files(directory) in (OLD_FILES, NEW_FILES)
        with guard_outputs([], [directory]):
            versions.append(read_files(directory))
        assert versions[-1] in (OLD_FILES, NEW_FILES)
        assert not [path for path in directory.parent.rglob(".partial-*/**/*") if path.name != "scratch.lock"]
        if status.returncode == 0:
            break
    assert versions[-1] == NEW_FILES
    assert mode == "exchange" or versions[:3] == [OLD_FILES] * 3


def test_interrupt_between_renames_restores_old_directory(tmp_path, monkeypatch):
    directory = write_files(tmp_path / "result", OLD_FILES)
    rename = Path.rename

    def interrupt_second_rename(source, destination):
        if source.parent.name == "new":
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(atomic_write, "_exchange_paths", lambda *_: False)
    monkeypatch.setattr(Path, "rename", interrupt_second_rename)
    with pytest.raises(KeyboardInterrupt), atomic_path(directory) as path:
        write_files(path, NEW_FILES)
    assert read_files(directory) == OLD_FILES
    assert list(tmp_path.iterdir()) == [directory]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_signal_preserves_old_output_and_removes_temporary_files(tmp_path, number):
    write_files(tmp_path, {"a": "old"})
    with subprocess.Popen(
        [sys.executable, "-c", WAITING_COMMAND, tmp_path],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(name, signal.SIG_DFL) for name in (signal.SIGINT, signal.SIGHUP)],
    ) as process:
        process.stdout.readline()
        recover_directory(tmp_path)
        assert list(tmp_path.rglob("faces.bin")), "a directory that is in use must not be removed"
        os.killpg(process.pid, number)
        assert b"Traceback" not in process.communicate()[1]
    if number == signal.SIGKILL:
        wait_until(lambda: not list(tmp_path.glob(".partial-*")))
    else:
        assert process.returncode == 128 + number
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert read_files(tmp_path) == {"a": "old"}


def test_full_disk_reports_output_path_and_preserves_old_files(tmp_path, monkeypatch):
    def fail_sync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_files(tmp_path, OLD_FILES)
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match="No space left") as error, atomic_files(tmp_path, OLD_FILES) as directory:
        write_files(directory, NEW_FILES)
    assert error.value.filename == str(tmp_path)
    assert read_files(tmp_path) == OLD_FILES
    assert not list(tmp_path.glob(".*"))


def test_atomic_files_preserves_unrelated_files_in_subdirectory(tmp_path):
    write_files(tmp_path / "nets", {"a": "old", "stale": "old", "notes": "mine"})
    with atomic_files(tmp_path, ["nets/a", "nets/b", "nets/stale"]) as directory:
        write_files(directory / "nets", NEW_FILES)
    assert read_files(tmp_path / "nets") == NEW_FILES | {"notes": "mine"}


def test_recovery_preserves_directories_of_other_programs(tmp_path):
    directory = write_files(tmp_path / ".partial-download", OLD_FILES)
    with create_temporary_directory(tmp_path):
        pass
    assert read_files(directory) == OLD_FILES


@pytest.mark.parametrize("create_link", [None, os.symlink, os.link])
@pytest.mark.parametrize("input_name", ["images/identity/a", "images"])
def test_guard_rejects_input_and_links_to_it(tmp_path, create_link, input_name):
    output_path = input_path = write_files(tmp_path / "images/identity", {"a": "old"}) / "a"
    if create_link:
        output_path = tmp_path / "link"
        create_link(input_path, output_path)
    with guard_outputs([tmp_path / input_name], [output_path]), pytest.raises(OutputError, match="is an input"):
        write_text(output_path, "new")
    assert output_path.read_text() == "old"


def test_guard_rejects_file_linked_from_input_directory(tmp_path):
    link_target = write_files(tmp_path / "link_target", {"a": "old"})
    images = write_files(tmp_path / "images", {})
    (images / "loop").symlink_to(images)
    (images / "identity").symlink_to(link_target)
    with guard_outputs([images]), pytest.raises(OutputError, match="is an input"):
        write_text(link_target / "a", "new")


def test_guard_rejects_directory_containing_input(tmp_path):
    directory = write_files(tmp_path / "model", OLD_FILES)
    with guard_outputs([], [directory]):
        protect_inputs([directory / "a"])
        with pytest.raises(OutputError, match="contains the input"), atomic_path(directory) as path:
            shutil.copytree(directory, path)


def test_rerun_replaces_previous_results_inside_input_directory(tmp_path):
    for text in ("first", "second"):
        with guard_outputs([tmp_path], [tmp_path / "results", tmp_path / "features"]):
            check_output(tmp_path / "features", lambda path: path.read_text() == "first")
            write_text(tmp_path / "features", text)
            write_text(tmp_path / "results/metrics", text)
    assert (tmp_path / "features").read_text() == (tmp_path / "results/metrics").read_text() == "second"
    with pytest.raises(OutputError, match="not an earlier result"):
        check_output(tmp_path / "features", lambda _: False)


def test_write_text_rejects_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OutputError, match="device or a pipe"):
        write_text(tmp_path / "pipe", "new")


def test_write_text_preserves_permissions(tmp_path):
    (tmp_path / "features").touch(mode=0o600)
    write_text(tmp_path / "features", "new")
    assert (tmp_path / "features").stat().st_mode & 0o777 == 0o600


def test_check_output_accepts_directory_with_only_temporary_files_of_killed_writer(tmp_path):
    program = "import os, sys; from caffe.system.atomic_write import atomic_files\n"
    program += "with atomic_files(sys.argv[1], ['a']): os._exit(9)"
    output_directory = tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", program, output_directory], check=False).returncode == 9
    assert any(output_directory.iterdir())
    check_output(output_directory, lambda _: False)
    assert not any(output_directory.iterdir())
