"""Several readers and writers of one LMDB in one process, both data formats, and write errors."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
import pytest

from caffe.formats.arrays import array_to_datum, read_blob
from caffe.formats.database import open_database, open_database_writer, write_database
from caffe.formats.lmdb_environments import get_read_environment
from support.bvlc import run_bvlc

RECORDS = [(b"%03d" % index, bytes([index]) * 100) for index in range(50)]


@pytest.fixture(autouse=True)
def database_in_work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_database("db", RECORDS)


def read_records(path="db"):
    return list(open_database(path).iterate_records())


def run_script(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_get_read_environment_reuses_environment_across_paths():
    Path("link").symlink_to("db")
    assert get_read_environment(Path("link")) is get_read_environment(Path("db").absolute())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_environment_closes_after_last_reader(tmp_path):
    first, second = open_database("db"), open_database("db")
    del first
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del second
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_replacing_database_affects_only_new_readers():
    existing_reader = open_database("db")
    for count in (3, 4, 5):
        write_database("db", RECORDS[:count])
        assert read_records() == RECORDS[:count]
    assert list(existing_reader.iterate_records()) == RECORDS


def test_reader_returns_records_appended_in_same_process():
    existing_reader = open_database("db")
    appended = [(b"large", bytes(12 << 20))]  # more than the reader's mapping
    with open_database_writer(Path("db")) as commit:
        commit(appended)
        assert len(open_database("db")) == 51
    assert list(existing_reader.iterate_records()) == RECORDS + appended


def test_lmdb_open_succeeds_before_and_during_read():
    with lmdb.open("db") as environment:
        records = open_database("db").iterate_records()
        assert next(records) == RECORDS[0]
        assert environment.stat()["entries"] == 50
    with lmdb.open("db") as environment:
        assert list(records) == RECORDS[1:]
        with pytest.raises(lmdb.Error, match="already open"):  # py-lmdb still checks the script's own calls
            lmdb.open("db")


def test_open_database_supports_concurrent_threads():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read_records, ["db"] * 200)) == [RECORDS] * 200


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_reads_database_open_in_parent():
    records = open_database("db").iterate_records()
    next(records)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(read_records).get(60) == RECORDS
    assert list(records) == RECORDS[1:]


@pytest.mark.parametrize("lib_version", [0, 1])
def test_open_database_reads_both_lmdb_versions(lib_version):
    with lmdb.open("other", lib_version=lib_version) as environment, environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(RECORDS)
    assert read_records("other") == RECORDS


def test_write_database_uses_bvlc_format_regardless_of_default_version(bvlc_prefix):
    record = array_to_datum(np.full((1, 1, 1), 7, np.uint8)).SerializeToString()
    script = f"from caffe.formats.database import write_database; write_database('other', [(b'a', {record!r})])"
    assert run_script(script, LMDB_DEFAULT_LIB_VERSION="1").returncode == 0
    run_bvlc(bvlc_prefix, "compute_image_mean", "other", "mean")
    assert read_blob("mean").item() == 7


def test_short_write_reports_system_error_and_preserves_database():
    result = run_script("""
import resource
from caffe.formats.database import write_database
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
write_database("db", [(b"a", bytes(2_000_000))])
""")
    assert result.stderr.rstrip().endswith("cannot write the LMDB db: File too large")
    assert read_records() == RECORDS
