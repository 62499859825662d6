"""Reading and writing LevelDB databases, through the optional library plyvel-next."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from caffe.errors import CaffeError
from caffe.system.atomic_write import StrPath
from caffe.system.optional_libraries import require_libraries

_TABLE_SUFFIXES = (".ldb", ".sst")

type Record = tuple[bytes, bytes]  # (key, value)


def is_leveldb(path: Path) -> bool:
    return (path / "CURRENT").is_file()


@contextmanager
def _use_library(error_prefix: str) -> Iterator[Any]:
    """Yield the library's module, and convert its errors in the block to CaffeError with `error_prefix`."""
    require_libraries("LevelDB", "plyvel_next")
    import plyvel_next

    try:
        yield plyvel_next
    except plyvel_next.Error as error:
        raise CaffeError(f"{error_prefix}: {os.fsdecode(error.args[0])}") from None


@contextmanager
def create_leveldb(directory: Path, display_path: StrPath) -> Iterator[Callable[[list[Record]], None]]:
    """Create a LevelDB in `directory`, which errors call `display_path`; yield a function that adds records."""
    with (
        _use_library(f"cannot write the LevelDB {display_path}") as library,
        library.DB(str(directory), create_if_missing=True, error_if_exists=True) as database,
    ):
        yield partial(_write_records, database)


def _write_records(database: Any, records: list[Record]) -> None:
    with database.write_batch() as batch:
        for key, value in records:
            batch.put(key, value)


class LevelDbDatabase:
    """A read-only LevelDB, with the interface of `LmdbDatabase`.

    The library locks and rewrites the directory that it opens, so it is given a temporary one. The original stays
    unchanged, may be read-only, and can have any number of readers.
    """

    backend = "LEVELDB"

    def __init__(self, path: Path) -> None:
        self.path = path
        with _use_library(f"{path} is not a readable LevelDB") as library:
            directory = Path(tempfile.mkdtemp(prefix="caffe-leveldb-"))
            weakref.finalize(self, _remove_directory, directory, os.getpid())
            _link_files(path, directory)
            self._database = library.DB(str(directory), paranoid_checks=True)
        if next(self.iterate_records(), None) is None:
            raise CaffeError(f"the LevelDB {path} has no records; expected at least 1")

    def __len__(self) -> int:
        return len(self._keys)

    @cached_property
    def _keys(self) -> list[bytes]:
        """All keys. LevelDB stores no record count, and this scan reads the entire database."""
        return [key for key, _ in self.iterate_records()]

    def iterate_records_at(self, indices: Iterable[int]) -> Iterator[Record]:
        """Yield the (key, value) records at `indices`, numbered in key order. All keys are loaded into memory."""
        with _use_library(f"the LevelDB {self.path} is corrupt"):
            for key in map(self._keys.__getitem__, indices):
                yield key, self._database.get(key, verify_checksums=True)

    def iterate_records(self, start_index: int = 0) -> Iterator[Record]:
        """Yield the (key, value) records in key order, starting at `start_index`."""
        start_key = self._keys[start_index] if start_index else None
        with _use_library(f"the LevelDB {self.path} is corrupt"):
            yield from self._database.iterator(start=start_key, verify_checksums=True, fill_cache=False)


def _link_files(source: Path, directory: Path) -> None:
    """Fill `directory` with links to the tables of the LevelDB `source`, and with copies of the files that can change.

    A table whose number exceeds that of the oldest log may be unfinished, and the library would overwrite it.
    """
    numbered_paths = [path for path in source.absolute().iterdir() if path.stem.isdecimal()]
    log_paths = [path for path in numbered_paths if path.suffix == ".log"]
    oldest_log_number = min((int(path.stem) for path in log_paths), default=0)
    for path in [source / "CURRENT", *source.glob("MANIFEST-*"), *log_paths]:
        shutil.copyfile(path, directory / path.name)
    for path in (path for path in numbered_paths if path.suffix in _TABLE_SUFFIXES):
        if int(path.stem) < oldest_log_number:
            (directory / path.name).symlink_to(path)
        else:
            shutil.copyfile(path, directory / path.name)


def _remove_directory(directory: Path, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # a forked child must not remove its parent's files
        shutil.rmtree(directory, ignore_errors=True)
