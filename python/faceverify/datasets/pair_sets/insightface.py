"""InsightFace's `.bin` files: a pickle of encoded images and labels, in which pair i is images 2i and 2i + 1."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from caffe.system.input_files import require_regular_file
from faceverify.datasets.pair_sets.pair_set import CUSTOM_SET_NAME, Pair, PairSet
from faceverify.datasets.pair_sets.pickle_reader import Call, read_pickle
from faceverify.errors import InputError

FOLD_COUNT = 10
MAX_BYTES = 4 << 30
# Each pair beyond BASE_PAIR_LIMIT needs MIN_BYTES_PER_PAIR in the file, so memory use is proportional to file size.
BASE_PAIR_LIMIT = 20_000
MIN_BYTES_PER_PAIR = 100
_NUMERIC_DTYPES = ("b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")


@dataclass(frozen=True, eq=False)
class PackedPairSet:
    """The `pairs` of a `.bin` file, and its distinct encoded `images` by name.

    A name includes a hash of the image, so that features extracted from another file cannot match it.
    """

    pairs: PairSet
    images: dict[str, bytes]


def read_packed_pairs(path: Path) -> PackedPairSet:
    """Read an InsightFace `.bin` file, without executing any code in it.

    Parameters
    ----------
    path : Path

    Returns
    -------
    PackedPairSet
        Its pairs are in ten consecutive folds.

    Raises
    ------
    InputError
        If the file is malformed, over a size limit, or has fewer than 20 pairs.
    """
    require_regular_file(path)
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, over the limit of {MAX_BYTES >> 30} GiB for an InsightFace pack")
    try:
        match content := read_pickle(path):
            case [[*_] as entries, labels]:
                if len(entries) > (limit := 2 * (BASE_PAIR_LIMIT + size // MIN_BYTES_PER_PAIR)):
                    raise InputError(f"it lists {len(entries):,} images in only {size:,} bytes; the limit is {limit:,}")
                pack = _index_images(entries, _parse_labels(labels, len(entries)))
            case _:
                actual = _describe_value(content)
                raise InputError(f"expected a pickle of a list of images and a list of labels, not {actual}")
    except InputError as error:
        raise InputError(f"{path} is not an InsightFace pack: {error}") from None
    if len(pack.pairs.same) < 2 * FOLD_COUNT:
        reason = f"too few for {FOLD_COUNT} folds with a genuine and an impostor pair each"
        raise InputError(f"{path} has {len(pack.pairs.same)} pairs, {reason}; expected at least {2 * FOLD_COUNT}")
    return pack


def _index_images(entries: Any, labels: list[bool]) -> PackedPairSet:
    names_by_content: dict[bytes, str] = {}
    names_by_id: dict[int, str] = {}  # a pickle can refer to one string many times; it must be copied only once
    names = []
    for index, entry in enumerate(entries):
        dtype, data = _unwrap_array(entry) or ("u1", entry)
        string = _unwrap_string(data)
        if dtype != "u1" or string is None:
            raise InputError(f"image {index} is neither bytes nor a uint8 array, but {_describe_value(entry)}")
        if id(string) not in names_by_id:
            content = _convert_to_bytes(string)
            name = f"{index:05d}-{hashlib.sha256(content).hexdigest()[:8]}"
            names_by_id[id(string)] = names_by_content.setdefault(content, name)
        names.append(names_by_id[id(string)])
    folds = [fold for fold, fold_labels in enumerate(np.array_split(labels, FOLD_COUNT)) for _ in fold_labels]
    pairs = list(map(Pair, names[::2], names[1::2], labels, folds))
    images = {name: content for content, name in names_by_content.items()}
    return PackedPairSet(PairSet.from_pairs(CUSTOM_SET_NAME, pairs, get_identity=None), images)


def _parse_labels(labels: Any, image_count: int) -> list[bool]:
    values = labels if isinstance(labels, list | tuple) else _decode_numbers(labels)
    if 2 * len(values) != image_count:
        raise InputError(f"it has {image_count:,} images, but {len(values):,} labels; expected two images per label")
    is_genuine = []
    for index, value in enumerate(values):
        numbers = _decode_numbers(value) if isinstance(value, Call) else [value]
        if len(numbers) != 1 or numbers[0] not in (0, 1):
            raise InputError(f"label {index} is neither true nor false, but {_describe_value(value)}")
        is_genuine.append(bool(numbers[0]))
    return is_genuine


def _describe_value(unpickled: Any) -> str:
    """Return a description of `unpickled` for error messages: a small number's value, an array's dtype, or its type."""
    if array := _unwrap_array(unpickled):
        return f"an array of dtype {array[0]}"
    return str(unpickled) if isinstance(unpickled, int | float) and abs(unpickled) < 1e9 else type(unpickled).__name__


def _decode_numbers(unpickled: Any) -> np.ndarray:
    """Return the elements of `unpickled` if it is a NumPy array or scalar, and otherwise an empty array."""
    dtype, data = _unwrap_array(unpickled) or ("u1", b"")
    content = _convert_to_bytes(_unwrap_string(data) or b"")
    return np.frombuffer(content, f"<{dtype}", count=len(content) // int(dtype[1]))


def _unwrap_array(unpickled: Any) -> tuple[str, Any] | None:
    """Return the dtype and the buffer of `unpickled` if it is a numeric NumPy array or scalar, and otherwise None."""
    match unpickled:
        case (
            Call("_reconstruct", _, (_, _, Call("dtype", (code, _, _)), _, data))
            | Call("_frombuffer", (data, Call("dtype", (code, _, _)), _, _))
            | Call("scalar", (Call("dtype", (code, _, _)), data))
        ):
            return next(((dtype, data) for dtype in _NUMERIC_DTYPES if code in (dtype, dtype.encode())), None)
    return None


def _unwrap_string(unpickled: Any) -> bytes | bytearray | str | None:
    """Return the string or bytes in `unpickled`, or None.

    Older pickle protocols represent bytes as calls of `bytes`, `bytearray` or `encode`, which are unwrapped.
    """
    match unpickled:
        case Call("bytes" | "bytearray", ()):
            return b""
        case Call("bytearray", (argument,)):
            unpickled = argument
    match unpickled:
        case Call("encode", (str(text), "latin1")):
            return text
    return unpickled if isinstance(unpickled, bytes | bytearray | str) else None


def _convert_to_bytes(string: bytes | bytearray | str) -> bytes:
    try:
        return string.encode("latin-1") if isinstance(string, str) else bytes(string)
    except UnicodeEncodeError as error:
        raise InputError(f"a string contains {error.object[error.start]!r}; expected Latin-1 or bytes") from None
