"""Cascade file formats: this project's .npz, the authors' MATLAB file, and the binary layout of wincle/NPD."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from caffe.system.atomic_write import StrPath, atomic_path
from caffe.system.input_files import open_input
from caffe.system.optional_libraries import MissingLibraryError, require_libraries
from faceverify.config import SHIPPED_CASCADE
from faceverify.detection.npd.cascade import Cascade, check_template_side, check_value_range
from faceverify.errors import InputError

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20  # of a file and of its decompressed content; the largest published cascade has 0.9 MB
ARRAY_NAMES = ("roots", "thresholds", "pixels", "intervals", "children", "leaves")

# The published files store no score threshold or framing. On CelebA, about 99% of a cascade's true detections reach
# its threshold below, and its framing is the median transform from its boxes to those of the 620-tree model.
DEEP_MIN_SCORE = 30.0
FRONTAL_MIN_SCORE = 10.0
FRONTAL_FRAMING = (1.3, -0.02)
UNCONSTRAINED_FRAMING = (1.29, 0.22)
FRONTAL_SIDE = 20
UNCONSTRAINED_HEADER = (24, 1226, 46401)


def load_cascade(path: StrPath = SHIPPED_CASCADE) -> Cascade:
    """Read a cascade file. The format is detected from the content.

    Parameters
    ----------
    path : path, optional
        An .npz file of `save_cascade`, a MATLAB 7.3 file of the NPD authors, or a binary file of wincle/NPD. The
        default is the packaged cascade.

    Returns
    -------
    Cascade

    Raises
    ------
    InputError
        If the file is corrupt, in another format or larger than 64 MB.
    MissingLibraryError
        If the file is a MATLAB file and h5py is not installed.
    """
    with open_input(path) as file:
        content = file.read(MAX_BYTES + 1)
    parse = _parse_npz if content[:2] == b"PK" else _parse_matlab if content[:6] == b"MATLAB" else _parse_binary
    try:
        _check_size(len(content))
        cascade = parse(content)
        _check_tree_count(len(cascade))
    except MissingLibraryError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and HDF5 raise many exception types for corrupt data
        raise InputError(f"{path} is not a usable NPD cascade: {error}") from None
    return cascade


def save_cascade(cascade: Cascade, path: StrPath) -> None:
    """Write a cascade atomically as a compressed .npz file. Equal cascades produce identical files.

    Parameters
    ----------
    cascade : Cascade
    path : path
        The output file. No suffix is appended.

    Raises
    ------
    OSError
        If `path` cannot be written.
    """
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **serialize_cascade(cascade))


def serialize_cascade(cascade: Cascade) -> dict[str, np.ndarray]:
    names = ("side", *ARRAY_NAMES, "min_score", "truncates", "framing")
    return {"npd_version": np.asarray(FORMAT_VERSION)} | {name: np.asarray(getattr(cascade, name)) for name in names}


def deserialize_cascade(arrays: Mapping[str, np.ndarray]) -> Cascade:
    if (version := int(arrays["npd_version"])) != FORMAT_VERSION:
        raise InputError(f"the format is version {version}; this release reads version {FORMAT_VERSION}")
    scale, shift = arrays["framing"].tolist()
    tree_arrays = {name: arrays[name] for name in ARRAY_NAMES}
    min_score = float(arrays["min_score"])
    truncates = bool(arrays["truncates"])
    return Cascade(int(arrays["side"]), min_score=min_score, truncates=truncates, framing=(scale, shift), **tree_arrays)


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"the content has at least {byte_count:,} bytes, over the limit of {MAX_BYTES >> 20} MB")


def _check_tree_count(tree_count: int) -> None:
    if not tree_count:
        raise InputError("the tree count is 0; expected at least 1")


def _parse_npz(content: bytes) -> Cascade:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        if "npd_version" not in arrays:
            raise InputError(f"the archive has no npd_version array; its first arrays are {arrays.files[:10]}")
        return deserialize_cascade(arrays)


def _convert_to_row_major(pixels: np.ndarray, side: int) -> np.ndarray:
    """Return the row-major equivalents of the column-major indices `pixels` in a template of `side` pixels."""
    check_value_range("pixels", pixels, 0, side**2 - 1)
    return pixels % side * side + pixels // side


def _parse_matlab(content: bytes) -> Cascade:
    if not content.startswith(b"MATLAB 7.3"):
        raise InputError(f"the format is {content[:10]!r}; expected MATLAB 7.3. Save the file again with -v7.3")
    require_libraries("reading a MATLAB cascade", "h5py")
    import h5py

    with h5py.File(io.BytesIO(content)) as file:

        def read_field(name: str) -> np.ndarray:
            if (dataset := file.get(f"npdModel/{name}")) is None:
                raise InputError(f"the file has no npdModel.{name}")
            _check_size(dataset.nbytes)
            return dataset[()]

        side = int(read_field("objSize").item())
        return Cascade(
            side,
            roots=read_field("treeRoot").ravel(),
            thresholds=read_field("stageThreshold").ravel(),
            pixels=_convert_to_row_major(np.column_stack([read_field("pixel1")[0], read_field("pixel2")[0]]), side),
            intervals=read_field("cutpoint").T,
            children=np.column_stack([read_field("leftChild").ravel(), read_field("rightChild").ravel()]),
            leaves=read_field("fit").ravel(),
            min_score=FRONTAL_MIN_SCORE if side == FRONTAL_SIDE else DEEP_MIN_SCORE,
            framing=FRONTAL_FRAMING if side == FRONTAL_SIDE else UNCONSTRAINED_FRAMING,
        )


def _parse_binary(content: bytes) -> Cascade:
    side, tree_count, split_count = header = tuple(np.frombuffer(content[:12].ljust(12), "<i4").tolist())
    if min(header) < 0 or len(content) != 12 + 12 * tree_count + 18 * split_count:
        raise InputError(f"truncated or unknown format ({len(content)} bytes); expected .npz, MATLAB 7.3 or wincle/NPD")
    check_template_side(side)
    _check_tree_count(tree_count)
    layout = [
        ("roots", "<i4", (tree_count,)),
        ("thresholds", "<f4", (tree_count,)),
        ("pair_indices", "<i4", (split_count,)),
        ("children", "<i4", (2, split_count)),
        ("intervals", "u1", (split_count, 2)),
        ("leaves", "<f4", (split_count + tree_count,)),
    ]
    record = np.frombuffer(content, np.dtype(layout), offset=12)[0]
    arrays = {name: record[name] for name in ("roots", "thresholds", "intervals", "leaves")}
    # A pair index enumerates all pixel pairs (p, q) with p < q in lexicographic order.
    starts = np.append(0, np.cumsum(np.arange(side**2 - 1, 0, -1)))
    first_pixels = np.searchsorted(starts, record["pair_indices"], side="right") - 1
    pixels = np.column_stack([first_pixels, record["pair_indices"] - starts[first_pixels] + first_pixels + 1])
    cascade = Cascade(side, pixels=pixels, children=record["children"].T, min_score=DEEP_MIN_SCORE, **arrays)
    if header == UNCONSTRAINED_HEADER:  # converted from the authors' MATLAB file, which only the header reveals
        return replace(cascade, pixels=_convert_to_row_major(pixels, side), framing=UNCONSTRAINED_FRAMING)
    return replace(cascade, truncates=True)
