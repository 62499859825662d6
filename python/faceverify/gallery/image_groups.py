"""Listing and embedding of images that are grouped by identity."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from faceverify.errors import InputError
from faceverify.images import list_images
from faceverify.verifier import Verifier
from faceverify.verifier.decision import check_subjects
from faceverify.verifier.inputs import ImageLike
from faceverify.verifier.results import EmbeddedFace

logger = logging.getLogger(__name__)


class FaceGroup(NamedTuple):
    """The faces of one identity, and the errors of its images that have no face, or no clear subject."""

    name: str
    faces: list[EmbeddedFace]
    errors: list[InputError]


def list_identity_images(directory: Path) -> dict[str, list[Path]]:
    """Return the images under each subdirectory of `directory` by its name. Raises InputError if there are none."""
    paths_by_name: dict[str, list[Path]] = {}
    top_level_count = 0
    for image in list_images(directory):
        if "/" in image:
            paths_by_name.setdefault(image.partition("/")[0], []).append(directory / image)
        else:
            top_level_count += 1
    if not paths_by_name:
        contents = "images only at its top level" if top_level_count else "no images"
        raise InputError(f"{directory} has {contents}; expected one subdirectory per person, such as Ada/1.jpg")
    if top_level_count:
        logger.warning(f"Ignored {top_level_count:,} image(s) in {directory} that are in no person's subdirectory")
    return paths_by_name


def embed_groups(
    verifier: Verifier, images_by_name: Mapping[str, Sequence[ImageLike]], channels: str = "bgr"
) -> Iterator[FaceGroup]:
    """Yield the faces of each name in `images_by_name`, in order. Batches span names."""
    all_images = itertools.chain.from_iterable(images_by_name.values())
    results = verifier.embed_images(all_images, channels=channels)
    for name, images in tqdm(images_by_name.items(), "Embedding", unit="identity", disable=None, leave=False):
        group = FaceGroup(name, [], [])
        for result in itertools.islice(results, len(images)):
            if isinstance(result, InputError):
                group.errors.append(result)
            elif error := check_subjects(result.sighting):
                group.errors.append(error)
            else:
                group.faces.append(result)
        yield group
