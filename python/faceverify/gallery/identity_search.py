"""The search of a training set for the identities of test sets, by the embeddings of their faces."""

import base64
import hashlib
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from caffe.system.output_guard import check_output
from faceverify.errors import InputError
from faceverify.gallery.index import TemplateIndex
from faceverify.gallery.matching import match_probes
from faceverify.images import SourceImage, read_image
from faceverify.preparation.exclusion import ImageLoaders
from faceverify.storage.hashing import compute_cache_key, hash_constants
from faceverify.storage.journal import Journal
from faceverify.verifier import Verifier
from faceverify.verifier.model_directory import COMPACT_DIRECTORY, read_model
from faceverify.verifier.templates import Template

CACHE_FILE = "face_search_embeddings.jsonl"
IMAGES_PER_IDENTITY = 4
# The rate of a test set's gallery, which is a loose bound. Among 375 held-out CelebA identities, it finds 99% of those
# in the gallery and 2% of the others. Losing a look-alike costs less than training on a test identity.
SEARCH_FAR = 0.5
MAX_PAIR_FAR = 5e-4  # so that a few test identities do not exclude that fraction of the training set
MAX_IDENTITY_IMAGE_COUNT = 50  # a larger test directory may show several people
IDENTITIES_PER_BATCH = 16

logger = logging.getLogger(__name__)


class IdentitySearch:
    """The `FaceMatcher` of `--exclude`. Each test set is a gallery, and each training identity a probe template.

    The embeddings are cached in CACHE_FILE in `cache_directory`, by the images' content. The caller must lock that
    directory. `verifier_directory` is the model's; it is loaded on first use.
    """

    def __init__(self, cache_directory: Path, verifier_directory: Path | None = None) -> None:
        self._cache_path = cache_directory / CACHE_FILE
        self._model = read_model(verifier_directory or COMPACT_DIRECTORY)
        self.fingerprint = compute_cache_key(self._model.manifest_sha256, hash_constants(sys.modules[__name__]))

    def match_identities(
        self, test_sets: Sequence[Sequence[Path]], identities: Iterable[ImageLoaders]
    ) -> Iterator[Path | None]:
        """Yield, lazily for each of `identities`, an image of the same person in `test_sets`, or None."""
        indexes = None
        for batch in itertools.batched(identities, IDENTITIES_PER_BATCH, strict=False):
            if indexes is None:
                indexes = [index for paths in test_sets if (index := self._index_test_set(paths))]
            templates = self._create_templates(batch) if indexes else []
            probes = {position: template for position, template in enumerate(templates) if template}
            matched_paths: dict[int, Path] = {}
            for index in indexes:
                far = min(SEARCH_FAR, MAX_PAIR_FAR * len(index))
                matches = zip(probes, match_probes(index, list(probes.values()), self._verifier, far), strict=True)
                matched_paths |= {position: Path(match.name) for position, match in matches if match.is_accepted}
            yield from map(matched_paths.get, range(len(batch)))

    @cached_property
    def _verifier(self) -> Verifier:
        return Verifier(self._model)

    @cached_property
    def _journal(self) -> Journal:
        check_output(self._cache_path)
        return Journal(self._cache_path, self._model.model_id)

    @cached_property
    def _cached_templates(self) -> dict[str, str | None]:
        """Templates in Base64 by the hash of their images; None if those have no usable face."""
        return dict(self._journal.read_entries())

    def _index_test_set(self, paths: Sequence[Path]) -> TemplateIndex:
        """Return the templates of the test identities in `paths`, each named after its first image."""
        index = TemplateIndex(self._model.model_id)
        groups = group_test_images(paths)
        progress = tqdm(groups, "Embedding test identities", unit="identity", disable=None, leave=False)
        for batch in itertools.batched(progress, IDENTITIES_PER_BATCH, strict=False):
            templates = self._create_templates([[partial(_load_image, path) for path in group] for group in batch])
            for group, template in zip(batch, templates, strict=True):
                if template:
                    index[str(group[0])] = template
        if not index:
            logger.warning(f"Warning: no face was found in the test set of {paths[0]}, so it is not searched by face.")
        return index

    def _create_templates(self, identities: Sequence[ImageLoaders]) -> list[Template | None]:
        """Return the template of each of `identities`, or None for one without a usable face."""
        cache = self._cached_templates
        samples = list(map(_load_sample, identities))
        keys = list(map(_hash_images, samples))
        new_samples = {key: images for key, images in zip(keys, samples, strict=True) if key not in cache}
        all_images = list(itertools.chain.from_iterable(new_samples.values()))
        results = iter(list(self._verifier.embed_images(all_images)) if all_images else [])
        for key, images in new_samples.items():
            faces = [face for face in itertools.islice(results, len(images)) if not isinstance(face, InputError)]
            content = Template.from_faces(faces, self._model.model_id).to_bytes() if faces else None
            cache[key] = base64.b64encode(content).decode() if content else None
            self._journal.append_entry([key, cache[key]])
        return [Template.from_bytes(base64.b64decode(text)) if text else None for text in map(cache.get, keys)]


def group_test_images(paths: Sequence[Path]) -> list[list[Path]]:
    """Return the images of a test set, grouped by identity.

    A directory is one identity, as in LFW and CFP. If it is the only one, as in CACD-VS, or contains other directories
    or more than MAX_IDENTITY_IMAGE_COUNT images, each of its images is an identity.
    """
    paths_by_directory: dict[Path, list[Path]] = {}
    for path in paths:
        paths_by_directory.setdefault(path.parent, []).append(path)
    ancestors = {ancestor for directory in paths_by_directory for ancestor in directory.parents}
    groups = []
    for directory, group in paths_by_directory.items():
        if len(paths_by_directory) == 1 or directory in ancestors or len(group) > MAX_IDENTITY_IMAGE_COUNT:
            groups += [[path] for path in group]
        else:
            groups.append(group)
    return groups


def _load_image(path: Path) -> SourceImage:
    return SourceImage(read_image(path))


def _load_sample(loaders: ImageLoaders) -> list[np.ndarray]:
    """Return the pixels of up to IMAGES_PER_IDENTITY evenly spaced `loaders`, as adjacent images are often alike."""
    count = min(len(loaders), IMAGES_PER_IDENTITY)
    images = []
    for position in range(count):
        with suppress(InputError):  # the duplicate search and the cropping report unreadable images
            image = loaders[position * len(loaders) // count]()
            images.append(image.pixels if image.annotated_face is None else image.annotated_face)
    return images


def _hash_images(images: Sequence[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for image in images:
        digest.update(repr(image.shape).encode())
        digest.update(image.tobytes())
    return digest.hexdigest()
