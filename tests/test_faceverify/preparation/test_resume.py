import errno
import itertools
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
from filelock import FileLock

from caffe.formats import database
from faceverify.datasets import image_dataset
from faceverify.preparation import lmdb_writer
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.storage.journal import Journal
from support.image_datasets import run_prepare_data, write_image_directory, write_random_image
from support.packed_datasets import (
    create_png,
    encode_recordio_payload,
    format_tsv_row,
    read_preparation_record,
    write_recordio,
    write_tsv,
)

# A forked child can be killed without the cost of starting Python again.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(lmdb_writer, "MAX_IMAGES_PER_COMMIT", 8)
    monkeypatch.setattr(image_dataset, "ENTRIES_PER_SAVE", 16)


def write_source(directory, kind="directories"):
    contents = [b"corrupt" * 20 if number % 9 == 4 else create_png(number) for number in range(48)]
    if kind == "tsv":
        rows = [format_tsv_row(f"m.0{index % 6}", content) for index, content in enumerate(contents)]
        return write_tsv(directory / "a.tsv", rows)
    if kind == "recordio":
        payloads = {index: encode_recordio_payload(index % 6, content) for index, content in enumerate(contents)}
        return write_recordio(directory / "pack", payloads)
    for number, content in enumerate(contents):
        write_random_image(directory / f"images/{number % 6}/{number}.png").write_bytes(content)
    return directory / "images"


def read_outputs(output_directory):
    record = read_preparation_record(output_directory)
    del record["outputs"]  # the prototxts contain the directory's path
    paths = [output_directory / name for name in ("train_lmdb", "val_lmdb")]
    lmdbs = [list(database.open_database(path).iterate_records()) for path in paths]
    return lmdbs, record, (output_directory / "labels.txt").read_text()


def assert_rerun_matches_clean_run(source, tmp_path, *options):
    actual = read_outputs(run_prepare_data(source, tmp_path / "out", *options))
    assert actual == read_outputs(run_prepare_data(source, tmp_path / "uninterrupted", *options))


def run_until_signal(signal_number, target, function_name, call_number, *arguments):
    """Run `prepare_data` in a child process that receives `signal_number`.

    The signal is sent before call `call_number` of the attribute `function_name` of `target`.
    """

    def run_child():
        original = getattr(target, function_name)
        calls = itertools.count()

        def send_signal_and_call(*arguments):
            if next(calls) == call_number:
                signal.raise_signal(signal_number)
            return original(*arguments)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        setattr(target, function_name, send_signal_and_call)
        run_prepare_data(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == (130 if signal_number == signal.SIGINT else -signal_number)


@pytest.mark.parametrize("kind", ["directories", "tsv", "recordio"])
@pytest.mark.parametrize(
    "interruption",
    [
        (signal.SIGKILL, Journal, "append_entry", 1),
        (signal.SIGKILL, Journal, "append_entry", 5),
        (signal.SIGKILL, Journal, "append_entry", 10),  # after a commit, before its journal entry
        (signal.SIGKILL, database, "_commit_records", 3),
        (signal.SIGINT, database, "_commit_records", 2),
    ],
)
def test_interrupted_run_resumes_to_identical_records(tmp_path, kind, interruption):
    source = write_source(tmp_path, kind)
    test_directory = write_random_image(tmp_path / "test/1.png", 7).parent
    options = ["--five-crops", "--exclude", test_directory, "--no-face-search"]
    run_until_signal(*interruption, source, tmp_path / "out", *options)
    assert not list(tmp_path.glob("out/[!.]*"))
    assert_rerun_matches_clean_run(source, tmp_path, *options)
    assert len(read_preparation_record(tmp_path / "out")["left_out"]) == 1 and not list(tmp_path.glob("out/.*"))


def test_interrupted_face_search_resumes_to_identical_records(tmp_path):
    source = write_source(tmp_path)
    options = ["--exclude", write_random_image(tmp_path / "test/1.png", 7).parent]
    run_until_signal(signal.SIGKILL, database, "_commit_records", 3, source, tmp_path / "out", *options)
    assert [path.name for path in tmp_path.glob("out/[!.]*")] == ["face_search_embeddings.jsonl"]
    assert_rerun_matches_clean_run(source, tmp_path, *options)


def test_failed_run_reports_face_crop_directory(tmp_path, monkeypatch, capsys):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(database, "_commit_records", raise_disk_full)
    with pytest.raises(SystemExit, match="No space left on device"):
        run_prepare_data(write_source(tmp_path), tmp_path / "out")
    assert f"face crops, delete {tmp_path / 'out/.unfinished'}" in capsys.readouterr().err


def test_resumed_run_crops_only_remaining_images(tmp_path, monkeypatch, capsys):
    source = write_image_directory(tmp_path / "images", [20, 20])
    crop_face = FaceCropper.__call__
    calls = []
    run_until_signal(signal.SIGKILL, database, "_commit_records", 4, source, tmp_path / "out")
    monkeypatch.setattr(FaceCropper, "__call__", lambda *arguments: calls.append(1) or crop_face(*arguments))
    run_prepare_data(source, tmp_path / "out")
    assert len(calls) == 38 - 24
    assert "Resuming train_lmdb after 24 images" in capsys.readouterr().out


@pytest.mark.parametrize("rename", [0, 4, 10, 11, 19, 20])
def test_sigkill_during_output_replacement_preserves_previous_outputs(tmp_path, rename):
    source = write_source(tmp_path)
    output_directory = run_prepare_data(source, tmp_path / "out")
    previous_outputs = read_outputs(output_directory)
    run_until_signal(signal.SIGKILL, Path, "rename", rename, source, output_directory, "--seed", "1")
    with pytest.raises(SystemExit, match="no such directory"):
        run_prepare_data(tmp_path / "mistyped", output_directory)
    assert read_outputs(output_directory) == previous_outputs
    assert_rerun_matches_clean_run(source, tmp_path, "--seed", "1")


@pytest.mark.parametrize(
    "options", ["--seed 1", "--encode png", "--five-crops", "--input-size 40", "--people 3", "--face-crop lfw"]
)
def test_changed_options_restart_preparation(tmp_path, options):
    source = write_source(tmp_path)
    options = options.split()
    run_until_signal(signal.SIGKILL, database, "_commit_records", 4, source, tmp_path / "out")
    assert_rerun_matches_clean_run(source, tmp_path, *options)


@pytest.mark.parametrize("kind", ["directories", "tsv", "recordio"])
def test_changed_source_restarts_preparation(tmp_path, capsys, kind):
    source = write_source(tmp_path, kind)
    run_until_signal(signal.SIGKILL, database, "_commit_records", 4, source, tmp_path / "out")
    os.utime(source if source.is_file() else max(source.rglob("*.*")), (1, 1))
    run_prepare_data(source, tmp_path / "out")
    assert "Resuming" not in capsys.readouterr().out


def test_changed_cropping_constant_restarts_preparation(tmp_path, monkeypatch, capsys):
    source = write_source(tmp_path)
    run_until_signal(signal.SIGKILL, database, "_commit_records", 4, source, tmp_path / "out")
    assert (tmp_path / "out/.unfinished").is_dir()
    monkeypatch.setattr("faceverify.detection.npd.grouping.NEW_CONSTANT", 1, raising=False)
    run_prepare_data(source, tmp_path / "out")
    assert "Resuming" not in capsys.readouterr().out


def test_journal_drops_truncated_line(tmp_path):
    Journal(tmp_path / "notes", "key").append_entry([1])
    with (tmp_path / "notes").open("a") as stream:
        stream.write("[2")
    journal = Journal(tmp_path / "notes", "key")
    assert list(journal.read_entries()) == [[1]]
    journal.append_entry([3])
    assert list(journal.read_entries()) == [[1], [3]]
    assert not list(Journal(tmp_path / "notes", "another").read_entries())


def test_concurrent_run_is_rejected(tmp_path):
    with FileLock(tmp_path / "out/.unfinished/lock"), pytest.raises(SystemExit, match="another prepare_data"):
        run_prepare_data(write_source(tmp_path), tmp_path / "out")
