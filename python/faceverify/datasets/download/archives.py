"""Safe extraction of zip and tar archives: only regular files, inside the output directory, with default modes."""

import gzip
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from tqdm import tqdm

from faceverify.errors import InputError

MAX_BYTES = 8 << 30
MAX_ENTRIES = 500_000
_FORMAT_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, EOFError)


class _ArchiveEntry(NamedTuple):
    name: str
    file_type: int  # such as stat.S_IFREG or stat.S_IFDIR
    size: int
    open: Callable[[], Any]


def extract_archive(path: Path, output_directory: Path) -> Path:
    """Extract the archive at `path` into `output_directory`, which must not exist.

    Return the deepest directory that contains all the extracted files.
    """
    output_directory.mkdir()
    total_size = 0
    try:
        with closing(_read_entries(path)) as entries:
            for count, entry in enumerate(tqdm(entries, desc="Unpacking", unit="file", leave=False, disable=None), 1):
                total_size += entry.size
                if total_size > MAX_BYTES:
                    raise InputError(f"it has at least {total_size:,} bytes, over the limit of {MAX_BYTES:,}")
                if count > MAX_ENTRIES:
                    raise InputError(f"it has at least {count:,} entries, over the limit of {MAX_ENTRIES:,}")
                _extract_entry(entry, output_directory)
    except InputError as error:
        raise InputError(f"{path} was not unpacked: {error}") from None
    except (*_FORMAT_ERRORS, RuntimeError) as error:  # RuntimeError: zipfile found encryption or unknown compression
        raise InputError(f"{path} is not a valid zip or tar archive ({str(error).splitlines()[0]})") from None
    while len(children := list(output_directory.iterdir())) == 1 and children[0].is_dir():
        output_directory = children[0]
    return output_directory


def _read_entries(path: Path) -> Generator[_ArchiveEntry]:
    if tarfile.is_tarfile(path):  # tested first, as a tar whose last member is a zip is also a valid zip
        with tarfile.open(path) as tar_file:
            for member in tar_file:
                file_type = stat.S_IFDIR if member.isdir() else stat.S_IFREG if member.isreg() else 0
                yield _ArchiveEntry(member.name, file_type, member.size, partial(tar_file.extractfile, member))
        return
    with zipfile.ZipFile(path) as zip_file:
        for info in zip_file.infolist():
            file_type = stat.S_IFDIR if info.is_dir() else stat.S_IFMT(info.external_attr >> 16) or stat.S_IFREG
            yield _ArchiveEntry(info.filename, file_type, info.file_size, partial(zip_file.open, info))


def _extract_entry(entry: _ArchiveEntry, output_directory: Path) -> None:
    name = PureWindowsPath(entry.name)  # splits at both kinds of slash, and recognises drive letters
    if name.anchor or ".." in name.parts:
        raise InputError(f"entry {entry.name!r} resolves outside the output directory; expected a relative path")
    if entry.file_type not in (stat.S_IFREG, stat.S_IFDIR):
        raise InputError(f"entry {entry.name!r} is a link or a device; expected a regular file or a directory")
    if entry.file_type == stat.S_IFDIR or any(part.startswith(".") or part == "__MACOSX" for part in name.parts):
        return
    path = output_directory.joinpath(*name.parts)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with entry.open() as input_file, path.open("xb") as output_file:
            shutil.copyfileobj(input_file, output_file)
    except FileExistsError, NotADirectoryError:
        raise InputError(f"entry {entry.name!r} collides with another entry at {path}") from None
