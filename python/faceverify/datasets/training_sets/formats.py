"""Detection of a training set's format."""

from collections.abc import Sequence
from pathlib import Path

from faceverify.datasets.image_dataset import ImageDataset
from faceverify.datasets.training_sets.celeba import find_identity_list, read_celeba
from faceverify.datasets.training_sets.image_directory import read_identity_directories, read_image_list
from faceverify.datasets.training_sets.insightface import is_recordio, read_recordio
from faceverify.datasets.training_sets.ms_celeb import is_ms_celeb, read_ms_celeb
from faceverify.errors import InputError

_PACKED_FORMATS = ((is_recordio, read_recordio), (is_ms_celeb, read_ms_celeb))


def open_dataset(
    path: Path, root: Path | None = None, partitions: Sequence[str] | None = None, journal_directory: Path | None = None
) -> ImageDataset:
    """Detect the format of a training set and index its images.

    Parameters
    ----------
    path : Path
        A directory with one subdirectory per identity, a Caffe list, CelebA, an MS-Celeb TSV or a RecordIO file.
    root : Path, optional
        For a list, the directory that its paths are relative to. The default is the list's directory.
    partitions : sequence of str, optional
        For CelebA, the partitions to read. The default is train and val.
    journal_directory : Path, optional
        Where the index of a packed file is saved, so that an interrupted scan resumes.

    Returns
    -------
    ImageDataset

    Raises
    ------
    InputError
        If `path` is missing or malformed, or `root` or `partitions` does not apply to its format.
    """
    if not root and (identity_list := find_identity_list(path)):
        return read_celeba(path, identity_list, partitions or ("train", "val"))
    if partitions:
        raise InputError(f"--partitions is for CelebA, but {path} is not read as CelebA")
    packed_path = path / "train.rec" if path.is_dir() else path
    if path.suffix == ".idx":
        packed_path = path.with_suffix(".rec")
    readers = (read for is_format, read in _PACKED_FORMATS if packed_path.is_file() and is_format(packed_path))
    read_packed = next(readers, None)
    if path.is_file() and not read_packed:
        if path.suffix in (".rec", ".idx"):
            raise InputError(f"{packed_path}: {'not a RecordIO' if packed_path.exists() else 'no such'} file")
        return read_image_list(path, root or path.parent)
    if not path.exists():
        raise InputError(f"{path}: no such directory or file")
    if root:
        raise InputError(f"--root is for a list of images, but {path} is not a list")
    return read_packed(packed_path, journal_directory) if read_packed else read_identity_directories(path)
