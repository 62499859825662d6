"""The public `Gallery` class."""

import logging
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

from caffe.errors import add_error_location
from caffe.system.atomic_write import StrPath
from faceverify.errors import InputError
from faceverify.gallery.image_groups import embed_groups
from faceverify.gallery.matching import match_probes
from faceverify.gallery.results import EnrollmentSummary, Identification
from faceverify.gallery.store import TemplateStore, normalize_identity_name
from faceverify.verifier import Sighting, Verifier
from faceverify.verifier.decision import check_subjects
from faceverify.verifier.image_quality import MIN_PAIR_QUALITY
from faceverify.verifier.inputs import ImageLike
from faceverify.verifier.model_directory import COMPACT_DIRECTORY
from faceverify.verifier.results import EmbeddedFace, check_far
from faceverify.verifier.templates import Template, check_model_id
from faceverify.verifier.verifier import DeviceRequest, TemplateInputs

logger = logging.getLogger(__name__)


class Gallery:
    """Names the enrolled people in an image, at a calibrated rate of naming a stranger.

    The search is exact, and the thresholds follow the present size. An instance is thread-safe, and supports `len`,
    `in`, iteration over `names`, and `gallery[name]`, which returns a `Template`.

    Parameters
    ----------
    verifier : Verifier, optional
        Detects and embeds the faces. The default is `Verifier.load()`.
    """

    def __init__(self, verifier: Verifier | None = None) -> None:
        if isinstance(verifier, str | os.PathLike):
            raise InputError(f"verifier must be a Verifier, not the path {verifier}; for a file, call Gallery.load")
        self.verifier = verifier or Verifier.load()
        self._store = TemplateStore(self.verifier.model.model_id, _get_recorded_directory(self.verifier))
        self._lock = threading.Lock()

    @classmethod
    def load(cls, path: StrPath, verifier: Verifier | None = None, device: DeviceRequest = None) -> Gallery:
        """Load a gallery file.

        Parameters
        ----------
        path : path
            The output of `save` or `faceverify enroll`.
        verifier : Verifier, optional
            The model that created the gallery. By default it is loaded from the directory that the file records.
        device : str or torch.device, optional
            The device of that default verifier, as in `Verifier.load`.

        Returns
        -------
        Gallery

        Raises
        ------
        InputError
            If the file is not a valid gallery, or its model is missing or is not that of `verifier`.
        """
        store = TemplateStore.load(path)
        if verifier is None:
            with add_error_location(f"the model of {path} cannot be loaded (if it has moved, pass it)", InputError):
                verifier = Verifier.load(store.verifier_directory, device)
        check_model_id(str(path), store.index.model_id, verifier.model.model_id)
        store.verifier_directory = _get_recorded_directory(verifier)
        gallery = cls(verifier)
        gallery._store = store
        return gallery

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the gallery atomically, and merge what other writers have saved to its file.

        A gallery's own file is the one that it was loaded from or first saved to. If that file has changed, or exists
        before the first save, this gallery's unsaved enrolments and removals are applied to it, and the gallery
        takes the result. Any other `path` gets a copy. The file keeps the verifier that it records, unless that
        verifier's directory no longer contains the model.

        Parameters
        ----------
        path : path
            Only its owner can read a new file.
        overwrite : bool
            Discard the content and the verifier of an existing gallery file instead of merging or refusing it.

        Raises
        ------
        InputError
            If `path` is not a gallery file. Without `overwrite`, also if it belongs to another model, or is neither
            this gallery's own file nor a copy that this gallery wrote.
        """
        with self._lock:
            for name in self._store.save(path, overwrite):
                self._log_outliers(name)

    @property
    def names(self) -> list[str]:
        """The enrolled names, sorted."""
        with self._lock:
            return sorted(self._store.index)

    def __len__(self) -> int:
        return len(self._store.index)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(name.strip()) and normalize_identity_name(name) in self._store.index

    def __getitem__(self, name: str) -> Template:
        with self._lock:
            return self._store.index[self._store.resolve_name(name)]

    def enroll(
        self,
        name: str,
        images: TemplateInputs | Template,
        *,
        replace: bool = False,
        channels: str = "bgr",
    ) -> None:
        """Add a person, or add images to an enrolled person. An image that is already enrolled is ignored.

        Parameters
        ----------
        name : str
        images : image, iterable of images, EmbeddedFace or Template
            Images as in `Verifier.verify`. One that does not resemble the person's other images is logged.
        replace : bool
            Remove the person's earlier images.
        channels : {"bgr", "rgb"}
            The channel order of colour arrays.

        Raises
        ------
        InputError
            If `name` is blank, an image has no usable face, or the template is another model's. Nothing is enrolled.
        """
        name = normalize_identity_name(name)
        if isinstance(images, Template):
            template = images
        else:
            template = self._create_template(self.verifier.embed_subjects(images, channels=channels))
        with self._lock:
            self._store.add_template(name, template, replace)
            if (quality := template.qualities.min()) < MIN_PAIR_QUALITY:
                logger.warning(f"Warning: an image of {name!r} has the quality {quality:.2f}, and may not show a face")
            self._log_outliers(name)

    def enroll_many(
        self, images_by_name: Mapping[str, Sequence[ImageLike]], *, replace: bool = False, channels: str = "bgr"
    ) -> EnrollmentSummary:
        """Enrol several people in batches, skipping the images that have no usable face.

        Parameters
        ----------
        images_by_name : mapping of str to sequence of images
        replace, channels
            As in `enroll`.

        Returns
        -------
        EnrollmentSummary

        Raises
        ------
        InputError
            If a name is blank, or its images are not in a list or tuple. Nothing is enrolled.
        """
        images_by_stored_name: dict[str, list[ImageLike]] = {}
        for name, images in images_by_name.items():
            if not isinstance(images, list | tuple):
                raise InputError(f"the images of {name!r} must be a list or a tuple, not {type(images).__name__}")
            images_by_stored_name.setdefault(normalize_identity_name(name), []).extend(images)
        summary = EnrollmentSummary()
        for group in embed_groups(self.verifier, images_by_stored_name, channels):
            summary.image_counts[group.name] = len(group.faces)
            summary.errors.extend(map(str, group.errors))
            if group.faces:
                self.enroll(group.name, self._create_template(group.faces), replace=replace)
        return summary

    def remove(self, name: str) -> None:
        """Remove a person and their embeddings. `save` removes them from the file.

        Parameters
        ----------
        name : str

        Raises
        ------
        InputError
            If `name` is not enrolled.
        """
        with self._lock:
            self._store.remove_identity(name)

    def identify(
        self,
        image: ImageLike | EmbeddedFace | Template,
        far: float | None = None,
        *,
        subject_only: bool = False,
        channels: str = "bgr",
    ) -> Identification:
        """Name the enrolled person in an image, or return an unknown result.

        Parameters
        ----------
        image : image, EmbeddedFace or Template
            An image as in `Verifier.verify`. Every face in it is searched for.
        far : float, optional
            The rate at which an image of strangers gets any name, from 1e-6 to 0.5. The default is the verifier's.
        subject_only : bool
            Search only for the face that `Verifier.verify` uses, and not for a bystander or a portrait on the wall.
        channels : {"bgr", "rgb"}
            The channel order of a colour array.

        Returns
        -------
        Identification
            That of the named face with the highest score or, if no face is named, of the most prominent face.

        Raises
        ------
        NoFaceError
            If no face is detected.
        InputError
            If `far` is out of range, the image is unreadable, the template is another model's, or with `subject_only`
            an enrolled face is off-centre or has a competing face.
        """
        results = self.identify_faces(image, far, subject_only=subject_only, channels=channels)
        return max(filter(None, results), key=lambda result: result.score, default=results[0])

    def identify_faces(
        self,
        image: ImageLike | EmbeddedFace | Template,
        far: float | None = None,
        *,
        subject_only: bool = False,
        channels: str = "bgr",
    ) -> list[Identification]:
        """Identify every face in an image.

        Parameters
        ----------
        image, far, subject_only, channels
            As in `identify`.

        Returns
        -------
        list of Identification
            One per face, the most prominent first.

        Raises
        ------
        NoFaceError, InputError
            As in `identify`.
        """
        if isinstance(image, EmbeddedFace):
            image = self.verifier.create_template(image)
        if isinstance(image, Template):
            image.check_model(self.verifier.model.model_id)
            return self._identify_probes([image], [None], self._resolve_far(far))
        (result,) = self.identify_images([image], far, subject_only=subject_only, channels=channels)
        if isinstance(result, InputError):
            raise result
        return result

    def identify_images(
        self,
        images: Iterable[ImageLike],
        far: float | None = None,
        *,
        subject_only: bool = False,
        channels: str = "bgr",
    ) -> Iterator[list[Identification] | InputError]:
        """Yield, lazily and in order, `identify_faces` of each of `images`, or the InputError that it caused."""
        far = self._resolve_far(far)
        embed_images = self.verifier.embed_images if subject_only else self.verifier.embed_all_faces
        for result in embed_images(images, channels=channels):
            if isinstance(result, InputError):
                yield result
                continue
            faces = result if isinstance(result, list) else [result]
            probes = [self._create_template([face]) for face in faces]
            identifications = self._identify_probes(probes, [face.sighting for face in faces], far)
            error = check_subjects(faces[0].sighting) if subject_only and identifications[0] else None
            yield error or identifications

    def _resolve_far(self, far: float | None) -> float:
        far = self.verifier.model.far if far is None else far
        check_far(far)
        return far

    def _create_template(self, faces: Sequence[EmbeddedFace]) -> Template:
        return Template.from_faces(faces, self.verifier.model.model_id)

    def _identify_probes(
        self, probes: Sequence[Template], sightings: Sequence[Sighting | None], far: float
    ) -> list[Identification]:
        """Return the identification of each of `probes`, the faces of one image, which share the rate `far`."""
        with self._lock:
            size = len(self)
            if not size:
                return [Identification(None, -1.0, math.inf, far, True, 0, sighting) for sighting in sightings]
            matches = match_probes(self._store.index, probes, self.verifier, far / len(probes))
        return [
            Identification(
                name=match.name if match.is_accepted else None,
                score=match.score,
                threshold=match.threshold,
                far=far,
                confirmed=self.verifier.is_confirmed(match.pair_far),
                gallery_size=size,
                face=sighting,
            )
            for match, sighting in zip(matches, sightings, strict=True)
        ]

    def _log_outliers(self, name: str) -> None:
        self._store.index[name].log_outliers(self.verifier.get_threshold, repr(name))


def _get_recorded_directory(verifier: Verifier) -> str | None:
    """Return the directory of `verifier`, or None for the packaged model, whose path depends on the installation."""
    directory = verifier.model.directory.resolve()
    return None if directory == COMPACT_DIRECTORY.resolve() else str(directory)
