"""Reading and writing databases of Datum records: LMDBs here, and LevelDBs through `leveldb`."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import lmdb

from caffe.errors import CaffeError
from caffe.formats.leveldb import LevelDbDatabase, create_leveldb, is_leveldb
from caffe.formats.leveldb import Record as Record
from caffe.formats.lmdb_environments import get_read_environment
from caffe.system.atomic_write import StrPath, atomic_path

BYTES_PER_COMMIT = 32 << 20
_PROBE_BYTES = 64 << 10
NOTES_FILE = "data_notes.txt"  # optional, beside data.mdb or an image list; describes the records' preprocessing
FINGERPRINTS_FILE = "data_fingerprints.bin"  # optional, beside data.mdb; identifies the training identities
MAX_NOTES_BYTES = 8 << 10
INITIAL_WEIGHTS_SEPARATOR = b"started from weights with these notes:\n"  # follows the data's notes in a caffemodel


def read_notes(directory: Path) -> bytes:
    """Return the content of NOTES_FILE in `directory`, or b"" if there is none."""
    return read_metadata_file(directory / NOTES_FILE, MAX_NOTES_BYTES)


def read_metadata_file(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, or b"" if it is missing. Raises CaffeError if it has over `max_bytes` bytes."""
    if not path.is_file():
        return b""
    if (size := path.stat().st_size) > max_bytes:
        raise CaffeError(f"{path} has {size:,} bytes; expected at most {max_bytes:,}, as every snapshot stores it")
    return path.read_bytes()


def write_database(path: StrPath, records: Iterable[Record]) -> int:
    """Write a new LMDB atomically, in the data format that BVLC Caffe reads.

    Parameters
    ----------
    path : path
        The database directory. An existing LMDB is replaced once the new one is complete.
    records : iterable of (bytes, bytes)
        The keys and values.

    Returns
    -------
    int
        The number of records in the database.

    Raises
    ------
    CaffeError
        If `path` contains other files, or the database cannot be written.
    """
    lmdb_files = {"data.mdb", "lock.mdb", NOTES_FILE, FINGERPRINTS_FILE}
    if Path(path).is_dir() and (other_names := {file.name for file in Path(path).iterdir()} - lmdb_files):
        raise CaffeError(f"{path} has the non-LMDB file {min(other_names)} and would be replaced; choose another path")
    with atomic_path(path) as temporary_path, _open_for_writing(temporary_path, path, sync=False) as environment:
        for chunk in iterate_chunks(records):
            _commit_records(environment, chunk)
        environment.sync(True)
        return environment.stat()["entries"]


def require_new_database(path: StrPath) -> None:
    """Raise CaffeError if `path` exists. Caffe's tools never replace a database."""
    if os.path.lexists(path):
        raise CaffeError(f"{path} exists; remove it, or choose another path for the database")


@contextmanager
def create_database(path: StrPath, backend: str) -> Iterator[Callable[[list[Record]], None]]:
    """Yield a function that adds a list of records to a new database, which appears at `path` if the block succeeds.

    `backend` is "lmdb" or "leveldb".
    """
    with atomic_path(path) as temporary_path:
        if backend == "leveldb":
            with create_leveldb(temporary_path, path) as write_records:
                yield write_records
        else:
            with _open_for_writing(temporary_path, path, sync=False) as environment:
                yield partial(_commit_records, environment)
                environment.sync(True)


@contextmanager
def open_database_writer(path: Path) -> Iterator[Callable[[list[Record]], None]]:
    """Open or create the LMDB at `path`, and yield a function that commits a list of records atomically and durably."""
    with _open_for_writing(path, path, sync=True) as environment:
        yield partial(_commit_records, environment)


@contextmanager
def _open_for_writing(directory: Path, display_path: StrPath, sync: bool) -> Iterator[lmdb.Environment]:
    directory.mkdir(exist_ok=True)
    _require_free_space(directory, display_path)  # LMDB maps a sparse lock.mdb, which raises SIGBUS on a full disk
    try:
        # lib_version=0 is the LMDB 0.9 data format, the only one that BVLC Caffe reads.
        with lmdb.open(str(directory), map_size=BYTES_PER_COMMIT, sync=sync, lib_version=0) as environment:
            yield environment
    except lmdb.Error as error:
        _require_free_space(directory, display_path)  # LMDB reports every short write as "Input/output error"
        raise CaffeError(f"cannot write the LMDB {display_path}: {error}") from None


def _require_free_space(directory: Path, display_path: StrPath) -> None:
    """Raise CaffeError, naming `display_path`, if data.mdb in `directory` cannot grow by _PROBE_BYTES.

    The message includes the operating system's error: a full disk, a quota or a file size limit.
    """
    data_path = directory / "data.mdb"
    try:
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.seek(data_path.stat().st_size if data_path.exists() else 0)
            probe.write(os.urandom(_PROBE_BYTES))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        raise CaffeError(f"cannot write the LMDB {display_path}: {error.strerror}") from None


def iterate_chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Yield `records` in lists of about BYTES_PER_COMMIT bytes."""
    chunk, byte_count = [], 0
    for record in records:
        chunk.append(record)
        byte_count += len(record[1])
        if byte_count >= BYTES_PER_COMMIT:
            yield chunk
            chunk, byte_count = [], 0
    yield chunk


def _commit_records(environment: lmdb.Environment, records: list[Record]) -> None:
    while True:
        try:
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(records)
            return
        except lmdb.MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])


class LmdbDatabase:
    """A read-only LMDB, as `open_database` returns it. Its length is the record count."""

    backend = "LMDB"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute_path = path.absolute()
        try:
            self._environment = get_read_environment(path)
        except lmdb.Error as error:
            raise CaffeError(f"{path} is not a readable LMDB: {error}") from None
        info, stat = self._environment.info(), self._environment.stat()
        # LMDB memory-maps the file, so reading past its end would raise SIGBUS.
        min_size = (info["last_pgno"] + 1) * stat["psize"]
        if (size := (path / "data.mdb").stat().st_size) < min_size:
            raise CaffeError(f"the LMDB {path} is truncated to {size:,} of {min_size:,} bytes; copy or build it again")
        self._record_count = stat["entries"]
        if not self._record_count:
            raise CaffeError(f"the LMDB {path} has no records; expected at least 1")

    def __len__(self) -> int:
        return self._record_count

    def iterate_records_at(self, indices: Iterable[int]) -> Iterator[Record]:
        """Yield the (key, value) records at `indices`, numbered in key order. All keys are loaded into memory."""
        with self._open_transaction() as transaction:
            keys = list(transaction.cursor().iternext(values=False))
            yield from ((keys[index], transaction.get(keys[index])) for index in indices)

    def iterate_records(self, start_index: int = 0) -> Iterator[Record]:
        """Yield the (key, value) records in key order, starting at `start_index`."""
        with self._open_transaction() as transaction:
            cursor = transaction.cursor()
            next(itertools.islice(cursor.iternext(values=False), start_index, None))
            yield from cursor.iternext()

    @contextmanager
    def _open_transaction(self) -> Iterator[Any]:  # lmdb.Transaction is typed with memoryviews, which never occur here
        try:
            try:
                transaction = self._environment.begin()
            except lmdb.MapResizedError:  # a writer has appended past the end of this environment's mapping
                self._environment = get_read_environment(self._absolute_path)
                transaction = self._environment.begin()
            with transaction:
                yield transaction
        except lmdb.Error as error:
            raise CaffeError(f"the LMDB {self.path} is corrupt: {error}") from None


type Database = LmdbDatabase | LevelDbDatabase


def open_database(path: StrPath) -> Database:
    """Return a read-only database for the LMDB or LevelDB directory `path`.

    Raises CaffeError if it is missing, empty or corrupt.
    """
    path = Path(path)
    if (path / "data.mdb").is_file():
        return LmdbDatabase(path)
    if is_leveldb(path):
        return LevelDbDatabase(path)
    cause = "it has neither an LMDB's data.mdb nor a LevelDB's CURRENT" if path.exists() else "no such directory"
    raise CaffeError(f"cannot open the database {path}: {cause}")
