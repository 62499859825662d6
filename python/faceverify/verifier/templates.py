"""`Template`: the storable embeddings of one identity, with the identifier of the model that computed them."""

import logging
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from caffe.errors import add_error_location
from caffe.system.atomic_write import StrPath, atomic_path
from caffe.system.input_files import InputFileError, open_input, read_input
from faceverify.errors import InputError
from faceverify.metric_learning.projection import normalize_rows

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 30
PRIVATE_FILE_MODE = 0o600  # of a new file with biometric data; a replaced file keeps its mode
DUPLICATE_COSINE = 0.9999  # two embeddings of the same image differ only by rounding
MAX_COMPARISON_COUNT = 4
OUTLIER_FAR = 0.1  # an image that fails even this lenient threshold probably shows another person
_MAGIC = b"FVTEMPL\0"
_HEADER = struct.Struct("<8sI64sII")  # magic, format version, model ID, image count, dimension count
_CHECKSUM = struct.Struct("<I")

logger = logging.getLogger(__name__)


class ScoredFace(Protocol):
    @property
    def embedding(self) -> np.ndarray: ...

    @property
    def quality(self) -> float: ...


@dataclass(frozen=True, eq=False, repr=False)
class Template:
    """The embeddings of one or more images of one person. It contains no pixels, but is biometric data.

    Create one with `Verifier.create_template`. `Verifier.verify` and `Gallery` accept it in place of an image.

    Attributes
    ----------
    embeddings : ndarray of shape (n_images, n_dimensions)
        Unit-length float32 rows.
    qualities : ndarray of shape (n_images,)
        The quality of each face, from 0 to 1.
    model_id : str
        The identifier of the model that computed them. Every other model refuses the template.
    """

    embeddings: np.ndarray
    qualities: np.ndarray
    model_id: str

    def __post_init__(self) -> None:
        check_embeddings(self.embeddings, self.qualities)
        if not len(self.embeddings):
            raise InputError("a template needs at least one image, got 0")

    def __repr__(self) -> str:
        return f"Template(image_count={self.image_count}, quality={self.quality:.2f}, model_id={self.model_id[:12]!r})"

    @classmethod
    def from_faces(cls, faces: Sequence[ScoredFace], model_id: str) -> Template:
        """Return the template of the distinct `faces`, which the model `model_id` embedded."""
        if not faces:
            raise InputError("a template needs at least one image, got 0")
        embeddings = np.array([face.embedding for face in faces], np.float32)
        return cls._from_distinct_rows(embeddings, np.array([face.quality for face in faces], np.float32), model_id)

    @classmethod
    def _from_distinct_rows(cls, embeddings: np.ndarray, qualities: np.ndarray, model_id: str) -> Template:
        is_new = [not np.any(embeddings[:index] @ row >= DUPLICATE_COSINE) for index, row in enumerate(embeddings)]
        return cls(embeddings[is_new], qualities[is_new], model_id)

    @property
    def image_count(self) -> int:
        return len(self.embeddings)

    @property
    def embedding(self) -> np.ndarray:
        """The normalised mean of `embeddings`. Its dot product with another embedding is their score."""
        if self.image_count == 1:
            return self.embeddings[0]
        total = self.embeddings.sum(axis=0)
        return total / (np.linalg.norm(total) or np.float32(1))

    @property
    def quality(self) -> float:
        """The mean of `qualities`."""
        return float(self.qualities.mean())

    @property
    def comparison_count(self) -> int:
        """The divisor of a false-accept rate, before the threshold for this template is looked up.

        Thresholds are calibrated on single images. Averaging removes noise from the scores of similar-looking
        impostors too, so a template has more false accepts at one threshold, by a factor that saturates.
        """
        return min(self.image_count, MAX_COMPARISON_COUNT)

    def merge_images(self, other: Template) -> Template:
        """Return a template with the images of this one, and those of `other` that it lacks."""
        other.check_model(self.model_id)
        embeddings = np.concatenate([self.embeddings, other.embeddings])
        return self._from_distinct_rows(embeddings, np.concatenate([self.qualities, other.qualities]), self.model_id)

    def log_outliers(self, get_threshold: Callable[[float], np.ndarray], description: str) -> None:
        """Warn about `description` if an image scores below `get_threshold(OUTLIER_FAR)` against the others' mean."""
        if self.image_count == 1:
            return
        scores = np.vecdot(self.embeddings, normalize_rows(self.embeddings.sum(axis=0) - self.embeddings))
        if outlier_count := np.sum(scores < get_threshold(OUTLIER_FAR)):
            logger.warning(
                f"Warning: {outlier_count} of the {len(scores)} images of {description} do not match the others "
                f"(lowest score {scores.min():.2f}). If they show another person, replace the images."
            )

    def check_model(self, model_id: str) -> None:
        """Raise InputError unless the model `model_id` computed this template."""
        check_model_id("the template", self.model_id, model_id)

    def to_bytes(self) -> bytes:
        """Serialise the template, for example for a database column."""
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, self.model_id.encode(), *self.embeddings.shape)
        content = header + self.embeddings.astype("<f4").tobytes() + self.qualities.astype("<f4").tobytes()
        return content + _CHECKSUM.pack(zlib.crc32(content))

    @classmethod
    def from_bytes(cls, content: bytes) -> Template:
        """Deserialise the result of `to_bytes`.

        Parameters
        ----------
        content : bytes-like

        Returns
        -------
        Template

        Raises
        ------
        InputError
            If `content` is not a template, is corrupt, or has a newer format version.
        """
        content = bytes(content)
        if not content.startswith(_MAGIC) or len(content) < _HEADER.size:
            raise InputError(f"not a template: its {len(content):,} bytes do not start with a template header")
        _, version, model_id, image_count, dimension_count = _HEADER.unpack_from(content)
        if version != FORMAT_VERSION:
            raise InputError(
                f"the template has format version {version}; expected {FORMAT_VERSION}: upgrade faceverify"
            )
        value_count = image_count * (dimension_count + 1)
        size = _HEADER.size + 4 * value_count
        if content[size:] != _CHECKSUM.pack(zlib.crc32(content[:size])):
            raise InputError("the template is corrupt or truncated: its CRC-32 does not match")
        values = np.frombuffer(content, "<f4", value_count, _HEADER.size).astype(np.float32)
        embeddings, qualities = np.split(values, [image_count * dimension_count])
        model_id = model_id.rstrip(b"\0").decode(errors="replace")
        return cls(embeddings.reshape(image_count, dimension_count), qualities, model_id)

    def save(self, path: StrPath) -> None:
        """Write `to_bytes()` atomically to `path`. A new file is private, and only a template is replaced."""
        if Path(path).is_file():
            with open_input(path) as file:
                if file.read(len(_MAGIC)) not in (_MAGIC, b""):
                    raise InputError(f"{path} exists and is not a template; choose another path")
        with atomic_path(path) as temporary_path:
            temporary_path.touch(PRIVATE_FILE_MODE)
            temporary_path.write_bytes(self.to_bytes())

    @classmethod
    def load(cls, path: StrPath) -> Template:
        """Read the file that `save` wrote to `path`. Raises InputError if it is unreadable, or as `from_bytes` does."""
        try:
            content = read_input(path, MAX_FILE_BYTES, "a template")
        except InputFileError as error:
            raise InputError(str(error)) from None
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        with add_error_location(path, InputError):
            return cls.from_bytes(content)


def check_embeddings(embeddings: np.ndarray, qualities: np.ndarray) -> None:
    """Raise InputError unless `embeddings` are unit-length float32 rows, with one of `qualities` in [0, 1] each."""
    if embeddings.ndim != 2 or embeddings.dtype != np.float32:
        raise InputError(f"embeddings is {embeddings.dtype} of shape {embeddings.shape}; expected a 2-D float32 array")
    if qualities.shape != (len(embeddings),) or qualities.dtype != np.float32:
        raise InputError(
            f"qualities is {qualities.dtype} of shape {qualities.shape}; expected {len(embeddings)} float32 values"
        )
    if not (np.abs(np.vecdot(embeddings, embeddings) - 1) < 1e-3).all():
        raise InputError("embeddings has a row that is not of unit length")
    if not ((qualities >= 0) & (qualities <= 1)).all():
        raise InputError("qualities has a value outside the range 0 to 1")


def check_model_id(description: str, actual_id: str, expected_id: str) -> None:
    """Raise InputError if `actual_id`, the model of the object in `description`, is not `expected_id`."""
    if actual_id != expected_id:
        raise InputError(
            f"{description} was created by another model ({actual_id[:12]}, not {expected_id[:12]}), and embeddings of "
            "two models cannot be compared; use the verifier that created it, or enrol the images again"
        )
