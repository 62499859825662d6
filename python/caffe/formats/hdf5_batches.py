"""An HDF5 file whose datasets grow by one batch of rows at a time."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from caffe.errors import CaffeError
from caffe.formats.binary import create_hdf5
from caffe.system.atomic_write import atomic_path


def write_first_batch(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Replace `path` atomically with an HDF5 file that has one extensible dataset per entry of `arrays`."""
    with atomic_path(path) as temporary_path, create_hdf5(temporary_path) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, maxshape=(None, *array.shape[1:]))


def append_batch(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Append the rows of `arrays` to the datasets that `write_first_batch` created in `path`.

    Raises CaffeError if the row shapes differ, or if the file was removed, replaced or is open elsewhere.
    """
    import h5py  # optional, and slow to import

    try:
        with h5py.File(path, "r+") as file:
            for name, array in arrays.items():
                if array.shape[1:] != (expected := file[name].shape[1:]):
                    raise CaffeError(f'the rows of "{name}" have shape {array.shape[1:]}; {path} has {expected}')
            for name, array in arrays.items():
                row_count = len(file[name])
                file[name].resize(row_count + len(array), axis=0)
                file[name][row_count:] = array
    except (OSError, KeyError) as error:
        raise CaffeError(f"cannot append to {path}: {error}") from None
