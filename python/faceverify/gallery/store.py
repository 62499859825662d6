"""The gallery file, and the merging of concurrent changes to it. Nothing here runs the gallery's model."""

import json
import unicodedata
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from caffe.errors import add_error_location
from caffe.system.atomic_write import StrPath, atomic_path
from caffe.system.input_files import InputFileError, require_regular_file
from faceverify.errors import InputError
from faceverify.gallery.index import TemplateIndex
from faceverify.storage.features import load_arrays
from faceverify.verifier.templates import PRIVATE_FILE_MODE, Template, check_embeddings, check_model_id

FORMAT_VERSION = 1
LOCK_TIMEOUT_SECONDS = 600
_CONTENT_ARRAYS = ("names", "image_counts", "embeddings", "qualities")


@dataclass(frozen=True)
class GalleryHeader:
    """The JSON array `header` of a gallery file.

    `verifier` is the model's directory, or None for the packaged model. `revision` is unique to each write.
    """

    format_version: int
    model_id: str
    verifier: str | None
    revision: str


class TemplateStore:
    """The templates of one model, and the changes to them since they were read from or written to their file."""

    def __init__(self, model_id: str, verifier_directory: str | None) -> None:
        self.index = TemplateIndex(model_id)
        self.verifier_directory = verifier_directory
        self._path: Path | None = None  # the file that changes are merged into
        self._revisions: dict[Path, str] = {}  # of each file, when it was last read or written
        self._removed_names: set[str] = set()
        self._new_names: set[str] = set()  # absent until they were enrolled since the last save
        self._enrolled_rows: dict[str, list[int]] = {}  # of each template, the images enrolled since the last save

    @classmethod
    def load(cls, path: StrPath) -> TemplateStore:
        """Return the store in the file `path`. Raises InputError if that is not a valid gallery file."""
        header, index = _read_gallery(Path(path))
        store = cls(header.model_id, header.verifier)
        store.index = index
        store._path = Path(path).resolve()
        store._revisions[store._path] = header.revision
        return store

    def add_template(self, name: str, template: Template, replace: bool = False) -> None:
        """Add the images of `template` to `name`. With `replace`, its earlier images are removed."""
        name = normalize_identity_name(name)
        template.check_model(self.index.model_id)
        if name not in self.index and name not in self._removed_names:
            self._new_names.add(name)
        if replace:
            self._discard_identity(name)
        self.index.add_images(name, template)
        # An image that was already present counts too, as another writer may have removed it.
        rows = (template.embeddings @ self.index[name].embeddings.T).argmax(axis=1).tolist()
        self._enrolled_rows[name] = sorted({*self._enrolled_rows.get(name, ()), *rows})

    def remove_identity(self, name: str) -> None:
        """Remove `name` and its images. Raises InputError if it is not enrolled."""
        name = self.resolve_name(name)
        self._discard_identity(name)
        if name in self._new_names:  # this undoes the enrolment, and must not delete another writer's record
            self._removed_names.remove(name)

    def resolve_name(self, name: str) -> str:
        """Return the stored form of `name`. Raises InputError if it is not enrolled."""
        stored_name = normalize_identity_name(name)
        if stored_name not in self.index:
            raise InputError(f"{name!r} is not among the {len(self.index):,} enrolled names")
        return stored_name

    def save(self, path: StrPath, overwrite: bool = False) -> list[str]:
        """Write the templates to `path` under an inter-process lock; see `Gallery.save`.

        Return the names whose new images were merged with another writer's.
        """
        resolved_path = Path(path).resolve()
        if resolved_path.is_dir():
            raise InputError(f"{path} is a directory; expected the path of a gallery file")
        lock = FileLock(resolved_path.with_name(f".{resolved_path.name}.lock"), timeout=LOCK_TIMEOUT_SECONDS)
        try:
            with lock:
                return self._save_locked(resolved_path, overwrite)
        except Timeout:
            raise InputError(f"another process has locked {path} for {LOCK_TIMEOUT_SECONDS} s; save again") from None

    def _save_locked(self, path: Path, overwrite: bool) -> list[str]:
        is_own_file = self._path in (None, path)
        index, verifier_directory, merged_names = self.index, self.verifier_directory, []
        if is_file_present(path) and (old_header := read_header(path)) and not overwrite:
            if old_header.revision != self._revisions.get(path):
                if not is_own_file:
                    cause = f"{path} is a gallery other than {self._path}, which this one belongs to"
                    raise InputError(f"{cause}; choose another path, or pass overwrite=True")
                index = _read_gallery(path)[1]
                check_model_id(str(path), index.model_id, self.index.model_id)
                merged_names = self._apply_changes(index)
            # Two verifiers with one model ID can have different thresholds, which every later reader would get.
            if old_header.verifier != verifier_directory and _is_verifier_available(old_header):
                verifier_directory = old_header.verifier
        header = GalleryHeader(FORMAT_VERSION, index.model_id, verifier_directory, uuid.uuid4().hex)
        _write_gallery(path, header, index)
        self._revisions[path] = header.revision
        if is_own_file:
            self.index = index
            self._path = path
            self._removed_names.clear()
            self._new_names.clear()
            self._enrolled_rows.clear()
        return merged_names

    def _discard_identity(self, name: str) -> None:
        if name in self.index:
            del self.index[name]
        self._enrolled_rows.pop(name, None)
        self._removed_names.add(name)

    def _apply_changes(self, index: TemplateIndex) -> list[str]:
        """Repeat the unsaved removals and additions on `index`. Return its names that the additions extended."""
        for name in self._removed_names:
            if name in index:
                del index[name]
        merged_names = [name for name in self._enrolled_rows if name in index]
        for name, rows in self._enrolled_rows.items():
            template = self.index[name]
            index.add_images(name, Template(template.embeddings[rows], template.qualities[rows], index.model_id))
        return merged_names


def _is_verifier_available(header: GalleryHeader) -> bool:
    """Return whether the verifier directory that `header` records still contains the gallery's model."""
    from faceverify.verifier.model_directory import COMPACT_DIRECTORY, read_model  # slow to load

    try:
        return read_model(Path(header.verifier or COMPACT_DIRECTORY)).model_id == header.model_id
    except InputError:
        return False


def normalize_identity_name(name: str) -> str:
    """Return `name` stripped, in Unicode's NFC, as macOS decomposes file names. Raises InputError if it is blank."""
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"name must be a string that is not blank, not {name!r}")
    return unicodedata.normalize("NFC", name.strip())


def is_file_present(path: Path) -> bool:
    """Return whether `path` exists and is not an empty file, such as one from `mktemp`."""
    return path.exists() and not (path.is_file() and path.stat().st_size == 0)


def read_header(path: Path) -> GalleryHeader:
    """Return the header of the gallery file `path`. Raises InputError if it is another file."""
    return _parse_header(_load_gallery_arrays(path, ()), path)


def _load_gallery_arrays(path: Path, content_names: tuple[str, ...]) -> dict[str, np.ndarray]:
    try:
        require_regular_file(path)
        return load_arrays(path, required=("header",), optional=content_names)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; expected a gallery file from `faceverify enroll`") from None
    except (InputError, InputFileError) as error:
        raise InputError(f"{error}; expected a gallery file from `faceverify enroll`") from None


def _parse_header(arrays: dict[str, np.ndarray], path: Path) -> GalleryHeader:
    match _decode_json(arrays["header"]):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; expected {FORMAT_VERSION}: upgrade faceverify")
        case {
            "format_version": int(version),
            "model_id": str(model_id),
            "verifier": str() | None as verifier,
            "revision": str(revision),
        }:
            return GalleryHeader(version, model_id, verifier, revision)
    raise InputError(f"{path} is corrupt: its header lacks format_version, model_id, verifier or revision")


def _read_gallery(path: Path) -> tuple[GalleryHeader, TemplateIndex]:
    arrays = _load_gallery_arrays(path, _CONTENT_ARRAYS)
    header = _parse_header(arrays, path)
    with add_error_location(f"{path} is corrupt", InputError):
        if missing_names := [name for name in _CONTENT_ARRAYS if name not in arrays]:
            raise InputError(f"it has no array named {', '.join(missing_names)}")
        encoded_names, image_counts, embeddings, qualities = (arrays[name] for name in _CONTENT_ARRAYS)
        check_embeddings(embeddings, qualities)
        names = _decode_json(encoded_names)
        if not isinstance(names, list) or set(map(type, names)) - {str} or len(set(names)) < len(names):
            raise InputError("names is not a JSON list of distinct strings")
        is_count_per_name = image_counts.dtype == np.int64 and image_counts.shape == (len(names),)
        if not is_count_per_name or (image_counts < 1).any() or image_counts.sum(dtype=float) != len(embeddings):
            raise InputError(f"image_counts is not {len(names):,} positive integers with the sum {len(embeddings):,}")
    return header, TemplateIndex.from_arrays(header.model_id, names, image_counts, embeddings, qualities)


def _write_gallery(path: Path, header: GalleryHeader, index: TemplateIndex) -> None:
    image_counts, embeddings, qualities = index.to_arrays()
    with atomic_path(path) as temporary_path:
        temporary_path.touch(PRIVATE_FILE_MODE)
        with temporary_path.open("wb") as file:
            np.savez(
                file,
                header=_encode_json(asdict(header)),
                names=_encode_json(index.names),
                image_counts=image_counts,
                embeddings=embeddings,
                qualities=qualities,
            )


def _encode_json(json_value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(json_value).encode(), np.uint8)


def _decode_json(array: np.ndarray) -> object:
    """Return the JSON value in the bytes of `array`, or None if they are not JSON."""
    try:
        return json.loads(array.tobytes())
    except ValueError, RecursionError:
        return None
