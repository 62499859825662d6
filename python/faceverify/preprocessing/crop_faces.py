"""Parallel loading and cropping of many images, and the statistics that output records report about them."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from caffe.system.parallel import map_in_processes, map_in_threads
from faceverify.errors import InputError
from faceverify.images import SourceImage
from faceverify.preprocessing.face_cropper import CroppedFace, FaceCropper

logger = logging.getLogger(__name__)


@dataclass
class CropStatistics:
    """Counts over a set of images. `missed_names` had no detection, and `skipped_names` were unreadable."""

    crop_method_counts: Counter[str] = field(default_factory=Counter)
    missed_names: list[str] = field(default_factory=list)
    skipped_names: list[str] = field(default_factory=list)
    multiple_face_count: int = 0

    @property
    def face_count(self) -> int:
        return self.crop_method_counts.total()

    @property
    def image_count(self) -> int:
        return self.face_count + len(self.skipped_names)

    def add_face(self, name: str, face: CroppedFace | None) -> None:
        """Count the `face` that `crop_faces` yielded for the image `name`."""
        if face is None:
            self.skipped_names.append(name)
            return
        self.crop_method_counts[face.crop_method] += 1
        self.multiple_face_count += face.has_other_faces
        if face.crop_method == "missed":
            self.missed_names.append(name)

    def add_statistics(self, other: CropStatistics) -> None:
        self.crop_method_counts.update(other.crop_method_counts)
        self.missed_names += other.missed_names
        self.skipped_names += other.skipped_names
        self.multiple_face_count += other.multiple_face_count

    def to_dict(self) -> dict[str, Any]:
        """Return the statistics of the readable images, under their keys in stored records."""
        counts = dict(self.crop_method_counts)
        return {"face_crops": counts, "missed": self.missed_names, "several_faces": self.multiple_face_count}


def crop_faces[Key](
    keys: Sequence[Key],
    load_image: Callable[[Key], SourceImage],
    cropper: FaceCropper,
    postprocess: Callable[[Key, SourceImage, CroppedFace], Any] | None = None,
    *,
    skip_unreadable: bool = True,
    return_pixels: bool = True,
    use_processes: bool = False,
    chunk_size: int = 1,
    prefetch_count: int = 256,
    show_progress: bool = True,
) -> Generator[tuple[Key, CroppedFace | None, Any]]:
    """Load images and crop their faces in parallel. Close the generator to stop its workers early.

    Parameters
    ----------
    keys : sequence
        The arguments of `load_image`, such as paths or indices.
    load_image : callable
        Returns the image of a key, or raises InputError.
    cropper : FaceCropper
    postprocess : callable, optional
        Runs in the worker with the key, the source image and the face, for example to fingerprint or encode them.
    skip_unreadable : bool
        Log a warning for an unreadable image and yield `(key, None, None)`, instead of raising the error.
    return_pixels : bool
        If false, the yielded faces have no pixels, which saves memory when only `postprocess` needs them.
    use_processes : bool
        Use forked processes for large inputs. Results must then be picklable, and side effects in memory are lost.
    chunk_size, prefetch_count : int
        The number of images per worker task, and the maximum number of buffered tasks.
    show_progress : bool
        Show a progress bar on a terminal.

    Yields
    ------
    tuple
        The key, its face and the result of `postprocess`, in the order of `keys`.

    Raises
    ------
    InputError
        If an image is unreadable and `skip_unreadable` is false.
    """

    def process_image(key: Key) -> tuple[CroppedFace, Any] | str:
        try:
            image = load_image(key)
            face = cropper(image.pixels, image.has_arbitrary_size, image.annotated_face)
        except InputError as error:
            if skip_unreadable:
                return str(error)  # the exception's traceback would keep the file's content in memory
            raise
        result = postprocess(key, image, face) if postprocess else None
        return face if return_pixels else replace(face, pixels=face.pixels[:0].copy()), result

    parallel_map = map_in_processes if use_processes else map_in_threads
    chunks = itertools.batched(keys, chunk_size, strict=False)
    disable = None if show_progress else True
    with closing(parallel_map(lambda chunk: list(map(process_image, chunk)), chunks, prefetch_count)) as results:
        progress = tqdm(keys, "Cropping faces", leave=False, unit="image", disable=disable)
        for key, outcome in zip(progress, itertools.chain.from_iterable(results), strict=True):
            if isinstance(outcome, str):
                logger.warning("Skipped: %s", outcome)
                yield key, None, None
            else:
                yield key, *outcome
