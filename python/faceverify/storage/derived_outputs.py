"""Replacing the tables and figures that a command derives from other files, without losing another result."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from caffe.system.atomic_write import atomic_files
from faceverify.errors import InputError
from faceverify.storage.hashing import compute_sha256
from faceverify.storage.output_directory import find_archive_path
from faceverify.storage.provenance import hash_source_path

logger = logging.getLogger(__name__)


@contextmanager
def stage_derived_outputs(directory: Path, names: Sequence[str], sources: Iterable[Path]) -> Iterator[Path]:
    """Yield a directory in which to create the files `names`; on success they replace those in `directory` together.

    A hidden record stores the hashes of the outputs and of the paths `sources`. Earlier outputs are moved to an
    `earlier-N` subdirectory if they were edited, or have a source that is not among `sources`.

    Raises InputError if one of `names` exists without a record.
    """
    record_name = f".{Path(names[0]).stem}.json"
    source_hashes = sorted(map(hash_source_path, sources))
    try:
        record = json.loads((directory / record_name).read_bytes())
        recorded_sources, recorded_hashes = set(record["sources"]), dict(record["outputs"])
    except FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError:
        recorded_sources, recorded_hashes = set(), {}
    hashes = {name: compute_sha256(directory / name) for name in names if (directory / name).is_file()}
    if unknown_names := [name for name in hashes if name not in recorded_hashes]:
        reason = "is not an output of this command, and would be replaced"
        raise InputError(f"{directory / unknown_names[0]} {reason}; move it, or choose another --out")
    is_replaceable = recorded_sources.issubset(source_hashes) and hashes.items() <= recorded_hashes.items()
    archive_name = find_archive_path(directory).name
    archived_names = {} if is_replaceable else {name: f"{archive_name}/{name}" for name in hashes}
    with atomic_files(directory, [*archived_names.values(), *names, record_name]) as staging_directory:
        yield staging_directory
        for name, archived_name in archived_names.items():
            (staging_directory / archive_name).mkdir(exist_ok=True)
            shutil.copyfile(directory / name, staging_directory / archived_name)
        record = {
            "sources": source_hashes,
            "outputs": {name: compute_sha256(staging_directory / name) for name in names},
        }
        (staging_directory / record_name).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    if archived_names:
        logger.warning(f"Moved the edited or unrelated earlier outputs to {directory / archive_name}")
