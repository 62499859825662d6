"""The public `Verifier` class."""

import functools
import itertools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from caffe.system.atomic_write import StrPath
from caffe.system.parallel import count_available_cores
from caffe.system.runtime import resolve_device
from faceverify.datasets.identities.training_identities import TrainingIdentities
from faceverify.errors import InputError
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.preprocessing.transforms import extract_test_crops
from faceverify.verifier import inputs
from faceverify.verifier.decision import FaceSet, check_subjects, compare_faces
from faceverify.verifier.encoder import Encoder, WorkerPool
from faceverify.verifier.face_selection import SelectedFace, SelectionOptions, select_faces
from faceverify.verifier.inputs import ImageLike
from faceverify.verifier.model_directory import COMPACT_DIRECTORY, VerifierModel, read_model
from faceverify.verifier.results import (
    Answer,
    EmbeddedFace,
    NoFaceError,
    OperatingPoint,
    get_operating_point,
    raise_first_error,
)
from faceverify.verifier.templates import Template

type Comparable = ImageLike | Template | EmbeddedFace
type ImagePairs = Iterable[tuple[Comparable, Comparable]]
type TemplateInputs = ImageLike | EmbeddedFace | Iterable[ImageLike | EmbeddedFace]
type FaceResult = EmbeddedFace | InputError
type DeviceRequest = str | int | torch.device | None


class _Stages(NamedTuple):
    cropper: FaceCropper
    encoder: Encoder
    workers: WorkerPool  # they run `cropper`, as a detector may use PyTorch too


def _load_stages(model: VerifierModel, device: DeviceRequest) -> _Stages:
    encoder = Encoder(model.net, list(model.readout.blob_weights), resolve_device(device))
    workers = WorkerPool(count_available_cores())
    return _Stages(workers.run_function(model.net.create_cropper), encoder, workers)


@functools.lru_cache(maxsize=4)  # a process pool unpickles the verifier again for every task
def _reload_stages(directory: Path, manifest_sha256: str, device: DeviceRequest) -> _Stages:
    model = read_model(directory)
    if model.manifest_sha256 != manifest_sha256:
        raise InputError(f"{directory} has been replaced since this verifier was loaded from it; load it again")
    return _load_stages(model, device)


class Verifier:
    """Decides whether two images show the same person, at a calibrated false-accept rate.

    Create one with `Verifier.load`. It is thread-safe and picklable, and on the CPU it can be used after a fork.

    An image is a path, an image file's bytes, a binary file object, a Pillow image, or a uint8 array of shape
    (height, width) or (height, width, 1, 3 or 4). If it has several faces, the largest central one is used; wrap it in
    a `FaceRegion` to select another.

    Attributes
    ----------
    model : VerifierModel
        The content of the model directory.
    """

    def __init__(self, model: VerifierModel, device: DeviceRequest = None) -> None:
        self.model = model
        self._requested_device = device
        self._loaded_stages: _Stages | None = _load_stages(model, device)

    @classmethod
    def load(cls, directory: StrPath | None = None, device: DeviceRequest = None) -> Verifier:
        """Load a verifier, without changing any process-wide setting of PyTorch or of the allocator.

        Parameters
        ----------
        directory : path, optional
            The output of `faceverify fit`. The default is the bundled compact model.
        device : str or torch.device, optional
            "cpu", "cuda" or "cuda:N". The default is the current CUDA device if it is usable, else the CPU.

        Returns
        -------
        Verifier

        Raises
        ------
        InputError
            If `directory` is not a complete, unmodified model directory.
        CaffeError
            If `device` is unknown or unusable.
        """
        return cls(read_model(COMPACT_DIRECTORY if directory is None else Path(directory)), device)

    def __getstate__(self) -> dict[str, object]:
        """Return the state to pickle, without the loaded net.

        The copy loads the net on first use, because an error during unpickling would hang a process pool.
        """
        return {"model": self.model, "_requested_device": self._requested_device, "_loaded_stages": None}

    @property
    def _stages(self) -> _Stages:
        if self._loaded_stages is None:
            model = self.model
            self._loaded_stages = _reload_stages(model.directory, model.manifest_sha256, self._requested_device)
        return self._loaded_stages

    @property
    def device(self) -> torch.device:
        """The device that runs the net."""
        return self._stages.encoder.device

    @property
    def input_size(self) -> int:
        """The side of the net's input, in pixels."""
        return self.model.net.input_size

    @property
    def training_identities(self) -> TrainingIdentities:
        """The identities that the net was trained on, and those that its projection was fitted on."""
        return TrainingIdentities(self.model.read_fingerprints(), self.model.directory)

    def operating_point(self, far: float | None = None) -> OperatingPoint:
        """Return the threshold for a false-accept rate, with the error rates measured at it.

        Parameters
        ----------
        far : float, optional
            The false-accept rate, from 1e-6 to 0.5. The default is the rate passed to `faceverify fit`. If the model
            has no threshold for `far`, the next lower rate is used.

        Returns
        -------
        OperatingPoint

        Raises
        ------
        InputError
            If `far` is out of range.
        """
        return get_operating_point(self.model.operating_points, self.model.far if far is None else far)

    def get_threshold(self, far: ArrayLike, quality_a: ArrayLike = 1, quality_b: ArrayLike = 1) -> np.ndarray:
        """Return the thresholds for false-accept rates and face qualities. The arguments are broadcast.

        Parameters
        ----------
        far : float or array-like
            Above 0 and at most 0.5. Thresholds are interpolated between the stored rates, and extrapolated below them.
        quality_a, quality_b : float or array-like
            The two faces' `quality`. The default gives the lowest threshold, that of `operating_point`.

        Returns
        -------
        ndarray
            Infinite for a pair that is too poor to be accepted.

        Raises
        ------
        InputError
            If `far` or a quality is out of range.
        """
        return self.model.get_threshold(far, quality_a, quality_b)

    def is_confirmed(self, far: float) -> bool:
        """Return whether the calibration set was large enough to confirm the false-accept rate `far`."""
        return self.model.is_confirmed(far)

    def verify(
        self,
        a: Comparable,
        b: Comparable,
        far: float | None = None,
        *,
        on_no_face: str = "raise",
        channels: str = "bgr",
        any_face: bool = False,
    ) -> Answer:
        """Decide whether two images show the same person.

        Parameters
        ----------
        a, b : image, Template or EmbeddedFace
        far : float, optional
            The false-accept rate, as in `operating_point`.
        on_no_face : {"raise", "center"}
            With "center", an image with no detected face is replaced by its centre crop.
        channels : {"bgr", "rgb"}
            The channel order of colour arrays. OpenCV's is "bgr".
        any_face : bool
            Decide whether any face of `a` matches any face of `b`. `far` is divided among the pairs of faces.

        Returns
        -------
        Answer
            The decision, with its score, its threshold and the calibration set's error rates.

        Raises
        ------
        NoFaceError
            If no face is detected in an image and `on_no_face` is "raise".
        LowQualityError, AmbiguousFaceError
            If the faces match, but are both too degraded, or may not be the subjects of their images.
        InputError
            The base class of those. If an argument is invalid, an image is unreadable or a template is another model's.
        """
        return self.verify_pairs([(a, b)], far, on_no_face=on_no_face, channels=channels, any_face=any_face)[0]

    def verify_pairs(
        self,
        pairs: ImagePairs,
        far: float | None = None,
        *,
        on_no_face: str = "raise",
        channels: str = "bgr",
        any_face: bool = False,
    ) -> list[Answer]:
        """Verify several pairs. An image that occurs in several of them is embedded once.

        The other parameters are those of `verify`. Returns one Answer for each of `pairs`, in order, and raises the
        error of the first pair that fails.
        """
        results = self.try_pairs(pairs, far, on_no_face=on_no_face, channels=channels, any_face=any_face)
        return raise_first_error(results)

    def try_pairs(
        self,
        pairs: ImagePairs,
        far: float | None = None,
        *,
        on_no_face: str = "raise",
        channels: str = "bgr",
        any_face: bool = False,
    ) -> list[Answer | InputError]:
        """Verify several pairs, returning the errors of individual pairs instead of raising them.

        The parameters are those of `verify_pairs`. Raises InputError only if `far` is out of range, or an item of
        `pairs` is not a pair.
        """
        point = self.operating_point(far)
        items = [item for pair in pairs for item in inputs.unpack_pair(pair)]
        distinct_items = {inputs.get_image_key(item): item for item in items}
        images = [item for item in distinct_items.values() if not isinstance(item, Template | EmbeddedFace)]
        image_results = iter(list(self._embed_selected(images, SelectionOptions(on_no_face, channels, any_face))))
        face_sets: dict[str | int, FaceSet | InputError] = {}
        for key, item in distinct_items.items():
            if isinstance(item, Template):
                face_sets[key] = self._load_template(item)
            else:
                faces = [item] if isinstance(item, EmbeddedFace) else next(image_results)
                face_sets[key] = faces if isinstance(faces, InputError) else FaceSet(faces, len(faces))

        def compare_pair(a: FaceSet | InputError, b: FaceSet | InputError) -> Answer | InputError:
            if isinstance(a, InputError):
                return a
            return b if isinstance(b, InputError) else compare_faces(self.model, point, a, b)

        sides = [face_sets[inputs.get_image_key(item)] for item in items]
        return list(map(compare_pair, sides[::2], sides[1::2]))

    def embed(self, paths: Iterable[ImageLike], on_no_face: str = "raise", *, channels: str = "bgr") -> np.ndarray:
        """Compute the embeddings of images. Unlike `verify`, this checks neither quality nor subject.

        Parameters
        ----------
        paths : iterable of images
        on_no_face, channels
            As in `verify`.

        Returns
        -------
        ndarray of shape (n_images, n_dimensions)
            Unit-length float32 rows. The dot product of two rows is their score.

        Raises
        ------
        NoFaceError
            If no face is detected in an image and `on_no_face` is "raise".
        InputError
            If an image is unreadable, or `paths` is a single image.
        """
        inputs.check_image_list(paths, "paths")
        faces = raise_first_error(self.embed_images(paths, on_no_face, channels=channels))
        if not faces:
            return self.embed_faces([np.zeros((self.input_size, self.input_size, 3), np.uint8)])[:0]
        return np.stack([face.embedding for face in faces])

    def find_faces(self, image: ImageLike, *, channels: str = "bgr") -> list[EmbeddedFace]:
        """Find and embed every face in an image.

        Parameters
        ----------
        image : image
        channels
            As in `verify`.

        Returns
        -------
        list of EmbeddedFace
            The largest central face first. Empty if there is no face.

        Raises
        ------
        InputError
            If `image` is unreadable.
        """
        results = [*self.embed_all_faces([image], channels=channels)]
        return [] if isinstance(results[0], NoFaceError) else raise_first_error(results)[0]

    def create_template(self, images: TemplateInputs, on_no_face: str = "raise", *, channels: str = "bgr") -> Template:
        """Embed one or more images of one person into a template, which `verify` accepts in place of an image.

        Parameters
        ----------
        images : image or EmbeddedFace, or an iterable of them
            An image that does not resemble the others is logged.
        on_no_face, channels
            As in `verify`.

        Returns
        -------
        Template

        Raises
        ------
        NoFaceError, InputError
            As in `embed`.
        AmbiguousFaceError
            If the subject of an image is off-centre or has a competing face, as a template cannot report that later.
        """
        template = Template.from_faces(self.embed_subjects(images, on_no_face, channels=channels), self.model.model_id)
        template.log_outliers(self.get_threshold, "the template")
        return template

    def embed_subjects(
        self, images: TemplateInputs, on_no_face: str = "raise", *, channels: str = "bgr"
    ) -> list[EmbeddedFace]:
        """Return the faces from which `create_template` builds its template, or raise its errors."""
        is_single = isinstance(images, EmbeddedFace) or inputs.is_single_image(images)
        items = list(cast(Iterable[ImageLike | EmbeddedFace], [images] if is_single else images))
        new_images = [item for item in items if not isinstance(item, EmbeddedFace)]
        new_faces = iter(raise_first_error(self.embed_images(new_images, on_no_face, channels=channels)))
        faces = [item if isinstance(item, EmbeddedFace) else next(new_faces) for item in items]
        raise_first_error(check_subjects(face.sighting) for face in faces)
        return faces

    def crop(self, photo: ImageLike, on_no_face: str = "raise", *, channels: str = "bgr") -> np.ndarray:
        """Crop a face to the net's input. An exported verifier takes such crops, with the channels first.

        The parameters and errors are those of `embed`, for the one image `photo`. Returns uint8 BGR pixels of shape
        (input_size, input_size, 3).
        """
        name, options = inputs.get_image_name(photo, 0), SelectionOptions(on_no_face, channels)
        (face,) = self._stages.workers.run_function(select_faces, self._stages.cropper, photo, name, options)
        return extract_test_crops(face.pixels, self.input_size, 1)[0]

    def embed_faces(self, faces: list[np.ndarray]) -> np.ndarray:
        """Return the embeddings of one batch of `faces`: uint8 BGR crops at the stored size, or from `crop`."""
        return self.model.readout(self._stages.encoder(faces))

    def embed_images(
        self, images: Iterable[ImageLike], on_no_face: str = "raise", *, channels: str = "bgr"
    ) -> Generator[FaceResult]:
        """Yield, lazily and in order, the face and embedding of each of `images`, or the InputError that it caused."""
        for result in self._embed_selected(images, SelectionOptions(on_no_face, channels)):
            yield result if isinstance(result, InputError) else result[0]

    def embed_all_faces(
        self, images: Iterable[ImageLike], on_no_face: str = "raise", *, channels: str = "bgr"
    ) -> Generator[list[EmbeddedFace] | InputError]:
        """Yield, as `embed_images` does, the list of all faces in each of `images`, the largest central one first."""
        return self._embed_selected(images, SelectionOptions(on_no_face, channels, all_faces=True))

    def _embed_selected(
        self, images: Iterable[ImageLike], options: SelectionOptions
    ) -> Generator[list[EmbeddedFace] | InputError]:
        inputs.check_image_list(images, "images")
        cropper, encoder, workers = self._stages

        def select_image_faces(indexed_image: tuple[int, ImageLike]) -> list[SelectedFace] | InputError:
            index, image = indexed_image
            try:
                return select_faces(cropper, image, inputs.get_image_name(image, index), options)
            except InputError as error:
                return error.with_traceback(None)  # its frames would keep the decoded image in memory

        with closing(workers.map_function(select_image_faces, enumerate(images), encoder.batch_size)) as results:
            for batch in itertools.batched(results, encoder.batch_size, strict=False):
                faces = [face for result in batch if not isinstance(result, InputError) for face in result]
                face_batches = itertools.batched(faces, encoder.batch_size, strict=False)
                embedded_faces = itertools.chain.from_iterable(map(self._embed_batch, face_batches))
                for result in batch:
                    yield result if isinstance(result, InputError) else [next(embedded_faces) for _ in result]

    def _embed_batch(self, faces: Sequence[SelectedFace]) -> list[EmbeddedFace]:
        embeddings = self.embed_faces([face.pixels for face in faces])
        qualities = self.model.compute_qualities(embeddings, np.array([face.sighting.detail for face in faces]))
        rows = zip(faces, qualities.tolist(), embeddings, strict=True)
        return [EmbeddedFace(replace(face.sighting, quality=quality), embedding) for face, quality, embedding in rows]

    def _load_template(self, template: Template) -> FaceSet | InputError:
        try:
            template.check_model(self.model.model_id)
        except InputError as error:
            return error
        return FaceSet.from_template(template)
