"""The .npz features file, which extraction writes and evaluation reads."""

import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from caffe.errors import add_error_location
from caffe.system.atomic_write import StrPath, atomic_path
from caffe.system.input_files import open_input
from caffe.system.parallel import map_in_threads
from faceverify.config import ReadoutConfig
from faceverify.errors import InputError
from faceverify.storage.hashing import compute_sha256

DEFAULT_BLOBS = ReadoutConfig.blobs
PER_IMAGE_DTYPES = {"image_digests": np.dtype(np.uint64), "in_training_set": np.dtype(bool)}
METADATA_ARRAYS = ("paths", "provenance", *PER_IMAGE_DTYPES)
# A blob with one of these names is stored with a prefix. The last two are arguments of np.savez.
RESERVED_NAMES = (*METADATA_ARRAYS, "file", "allow_pickle")


@dataclass(frozen=True, eq=False)
class Features:
    """The feature vectors of a list of images.

    Parameters
    ----------
    paths : list of str
        The distinct image paths. Row i of every array describes `paths[i]`.
    blobs : dict of ndarray
        The embedding, or the two blobs to fuse, by name.
    provenance : dict
        JSON-serialisable metadata about the extraction.
    image_digests : ndarray of uint64, optional
        The `compute_image_digest` of each image.
    in_training_set : ndarray of bool, optional
        Whether each image matches the model's training fingerprints.

    Raises
    ------
    InputError
        If an array has the wrong shape or type, or a path is duplicated.
    """

    paths: list[str]
    blobs: dict[str, np.ndarray]
    provenance: dict[str, Any] = field(default_factory=dict)
    image_digests: np.ndarray | None = None
    in_training_set: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, rows in self.blobs.items():
            if rows.ndim != 2 or len(rows) != len(self.paths) or not rows.shape[1]:
                raise InputError(f"{name} has shape {rows.shape}; expected ({len(self.paths)} paths, dimension > 0)")
            if rows.dtype.kind not in "fiu":
                raise InputError(f"{name} has dtype {rows.dtype}; expected a floating-point or integer dtype")
        for name, values in self._get_per_image_arrays().items():
            dtype = PER_IMAGE_DTYPES[name]
            if values.shape != (len(self.paths),):
                raise InputError(f"{name} has shape {values.shape}; expected ({len(self.paths)},), one value per path")
            if values.dtype != dtype:
                raise InputError(f"{name} has dtype {values.dtype}; expected {dtype}")
        if len(set(self.paths)) < len(self.paths):
            path, count = Counter(self.paths).most_common(1)[0]
            raise InputError(f"{path} is listed {count} times in paths; expected once")

    @property
    def embeddings(self) -> np.ndarray:
        """The array of the last blob, with one row per path. In a fusion of two blobs, its weight is `1 - alpha`."""
        return list(self.blobs.values())[-1]

    @property
    def readout(self) -> ReadoutConfig:
        """The ReadoutConfig stored in `provenance`, restricted to `blobs`.

        If none is stored, two blobs are fused as in the CB-VGG paper, and one blob is scored by cosine similarity.
        """
        readout = _parse_readout(self.provenance)
        if readout is None:
            readout = ReadoutConfig() if len(self.blobs) == 2 else ReadoutConfig.for_cosine(*self.blobs)
        return readout if readout.blobs == tuple(self.blobs) else readout.select_blobs(list(self.blobs))

    def save(self, path: StrPath) -> None:
        """Write the features to the .npz file `path` atomically."""
        arrays = {_get_array_name(name): rows for name, rows in self.blobs.items()}
        arrays |= self._get_per_image_arrays()
        save_arrays(path, paths=np.array(self.paths, dtype=str), **arrays, provenance=json.dumps(self.provenance))

    @classmethod
    def load(cls, path: StrPath, blob: str | None = None) -> Features:
        """Return the Features in the .npz file `path`. If `blob` is set, only that blob is loaded.

        Raises InputError if the file is invalid.
        """
        metadata = load_arrays(path, required=("paths",), optional=METADATA_ARRAYS[1:])
        with add_error_location(path, InputError, caught_type=ValueError):
            paths = _decode_paths(metadata["paths"])
            provenance = _parse_provenance(str(metadata.get("provenance", "{}")))
            readout = _parse_readout(provenance)
            names = (blob,) if blob else readout.blobs if readout else _find_blobs(path)
        arrays = load_arrays(path, required=tuple(map(_get_array_name, names)))
        with add_error_location(path, InputError, caught_type=ValueError):
            blobs = {name: arrays[_get_array_name(name)] for name in names}
            return cls(paths, blobs, provenance, **{name: metadata.get(name) for name in PER_IMAGE_DTYPES})

    def _get_per_image_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in PER_IMAGE_DTYPES if getattr(self, name) is not None}


def read_provenance(path: StrPath) -> dict[str, Any]:
    """Return the provenance of the features file `path`, without loading its blobs.

    Raises InputError if the file is invalid.
    """
    arrays = load_arrays(path, required=("paths",), optional=("provenance",))
    with add_error_location(path, InputError, caught_type=ValueError):
        return _parse_provenance(str(arrays.get("provenance", "{}")))


def compute_image_digest(path: Path) -> int:
    """Return the first 64 bits of the SHA-256 of the image file `path`."""
    return int(compute_sha256(path)[:16], 16)


def add_image_digests(features: Features, image_paths: Iterable[Path]) -> Features:
    """Return a copy of `features` whose `image_digests` are computed from `image_paths`, one file per row."""
    return replace(features, image_digests=np.fromiter(map_in_threads(compute_image_digest, image_paths), np.uint64))


def _get_array_name(blob: str) -> str:
    return f"blob_{blob}" if blob in RESERVED_NAMES else blob


def _find_blobs(path: StrPath) -> tuple[str, ...]:
    """Return the blob names of the features file `path` if it stores no readout: fc6 and fc7, or its only array."""
    with np.load(path) as file:
        names = [name for name in file.files if name not in METADATA_ARRAYS]
    if set(DEFAULT_BLOBS).issubset(names):
        return DEFAULT_BLOBS
    if len(names) != 1:
        raise InputError(
            f"expected the arrays fc6 and fc7, or one array, besides paths; found {', '.join(names) or 'none'}. "
            "Select the embedding with --blob"
        )
    return (names[0],)


def _decode_paths(paths: np.ndarray) -> list[str]:
    if paths.ndim != 1 or paths.dtype.kind not in "US":
        raise InputError(f"paths is {paths.dtype} of shape {paths.shape}; expected a 1-D array of strings")
    return (np.char.decode(paths, "utf-8") if paths.dtype.kind == "S" else paths).tolist()


def _parse_provenance(text: str) -> dict[str, Any]:
    try:
        provenance = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"provenance is not JSON: {error}") from None
    if not isinstance(provenance, dict):
        raise InputError(f"provenance has type {type(provenance).__name__}; expected a JSON object")
    counts = provenance.get("face_crops", {})
    if not isinstance(counts, dict) or not all(isinstance(count, int) for count in counts.values()):
        raise InputError(f"provenance.face_crops is {counts!r}; expected a mapping of names to counts")
    if not isinstance(provenance.get("several_faces", 0), int):
        raise InputError(f"provenance.several_faces is {provenance['several_faces']!r}; expected an integer")
    overlap = provenance.get("training_overlap", "unknown")
    if overlap not in ("complete", "partial", "unknown"):
        raise InputError(f'provenance.training_overlap is {overlap!r}; expected "complete", "partial" or "unknown"')
    return provenance


def _parse_readout(provenance: dict[str, Any]) -> ReadoutConfig | None:
    return ReadoutConfig.from_json(json.dumps(provenance["readout"])) if "readout" in provenance else None


def save_arrays(path: StrPath, **arrays: Any) -> None:
    """Write `arrays` atomically to the .npz file `path`. Unlike `np.savez`, it appends no suffix to `path`."""
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:  # NumPy appends .npz to a path
        np.savez(file, **arrays)


def load_arrays(path: StrPath, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """Return a dict of the arrays named in `required` and `optional`, from the .npz file `path`.

    Raises InputError if the file is corrupt, lacks a required array, or contains a pickled array, which could execute
    code when it is loaded.
    """
    try:
        with open_input(path) as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            stored_names = file.files
            arrays = {name: np.asarray(file[name]) for name in required + optional if name in stored_names}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path}: not a complete .npz file ({error})") from None
    except ValueError as error:
        raise InputError(f"{path}: arrays must contain plain numbers or strings ({error})") from None
    if missing := [name for name in required if name not in arrays]:
        raise InputError(f"{path}: no array named {', '.join(missing)}; found {', '.join(stored_names) or 'none'}")
    return arrays
