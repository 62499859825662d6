"""Atomic creation of a data set's directory from its published files."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from caffe.system.atomic_write import atomic_path
from caffe.system.input_files import require_regular_file
from faceverify.datasets.download.archives import extract_archive
from faceverify.datasets.download.layout_check import check_layout
from faceverify.datasets.download.transfer import describe_mismatch, download_file, has_valid_checksum
from faceverify.datasets.registry import DatasetSpec, PublishedFile
from faceverify.errors import InputError

logger = logging.getLogger(__name__)


def fetch_dataset(spec: DatasetSpec, directory: Path, input_paths: Sequence[Path]) -> str:
    """Create the directory of a data set, or verify it if it exists.

    Parameters
    ----------
    spec : DatasetSpec
    directory : Path
        The directory to create. It appears only after its layout has been verified.
    input_paths : sequence of Path
        Manually downloaded files, or directories that contain them. The other files of `spec` are downloaded.

    Returns
    -------
    str
        A summary of the contents, such as "400 images, 40 identities".

    Raises
    ------
    InputError
        If a file is unavailable or has the wrong checksum, or the result is incomplete.
    """
    if directory.exists() and any(directory.iterdir()):
        try:
            return check_layout(spec, directory)
        except (InputError, FileNotFoundError) as error:
            raise InputError(f"{directory} already exists and is not a complete copy; move it first. {error}") from None
    if not spec.files:
        raise InputError(f"{spec.title} cannot be downloaded automatically; put a copy in {directory} and use --check")
    paths = _match_input_files(input_paths, spec.files)
    input_files = list(paths.values())
    if missing_names := [file.name for file in spec.files if file not in paths and not file.urls]:
        raise InputError(f"download {', '.join(missing_names)} from {spec.location} under its terms, and use --from")
    download_directory = directory.with_name(f".{directory.name}-downloads")
    for file in sorted(spec.files, key=lambda file: file.unpack_to is not None):  # small files first, to fail early
        if not file.checksum:
            logger.info("No checksum is known for %s, so only its layout is checked.", file.name)
        if file not in paths:
            paths[file] = download_file(file, download_directory)
    with atomic_path(directory) as staging_directory:
        staging_directory.mkdir(exist_ok=True)
        for file in spec.files:
            _install_file(file, paths[file], staging_directory)
        try:
            summary = check_layout(spec, staging_directory)
        except (InputError, FileNotFoundError) as error:
            cause = str(error).replace(str(staging_directory), staging_directory.name)
            raise InputError(f"the files are not a complete copy of {spec.title}: {cause}") from None
        if directory.exists():
            directory.resolve().rmdir()  # fails if files were added in the meantime, which preserves them
    _remove_downloads(download_directory, input_files)
    return summary


def _remove_downloads(download_directory: Path, input_files: Sequence[Path]) -> None:
    """Delete `download_directory`, except for any of `input_files` in it."""
    with suppress(OSError):  # it is absent, or still contains an input
        for path in list(download_directory.iterdir()):
            if not any(map(path.samefile, input_files)):
                path.unlink()
        download_directory.rmdir()


def _install_file(file: PublishedFile, path: Path, directory: Path) -> None:
    """Copy or extract `path`, the local copy of `file`, into `directory`."""
    if file.unpack_to is None:
        shutil.copyfile(path, directory / file.name)
        return
    content_directory = extract_archive(path, directory.with_name(f"{directory.name}-{file.name}"))
    (directory / file.unpack_to).mkdir(exist_ok=True)
    for entry in list(content_directory.iterdir()):
        entry.rename(directory / file.unpack_to / entry.name)


def _match_input_files(input_paths: Sequence[Path], files: Sequence[PublishedFile]) -> dict[PublishedFile, Path]:
    """Return the local path of each of `files` that is among, or in a directory among, `input_paths`.

    Files are matched by name and checksum, or by checksum alone if the name is unknown.
    """
    paths = {}
    for input_path in input_paths:
        children = [input_path / file.name for file in files if (input_path / file.name).is_file()]
        if input_path.is_dir() and not children:
            raise InputError(f"{input_path} has none of the expected files: {', '.join(file.name for file in files)}")
        for path in children or [input_path]:
            require_regular_file(path)
            candidates = [file for file in files if file.name == path.name] or files
            matching_file = next((file for file in candidates if has_valid_checksum(path, file)), None)
            if not matching_file:
                raise InputError(f"{path}: {describe_mismatch(path, candidates[0])}. To use it, unpack it manually")
            paths[matching_file] = path
    return paths
