"""`fit_verifier`, the Python form of `faceverify fit`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caffe.system.atomic_write import StrPath
from caffe.system.output_guard import guard_outputs
from faceverify.config import ModelOptions
from faceverify.errors import InputError
from faceverify.verifier.fitting.config import FitConfig, NetFiles
from faceverify.verifier.fitting.pipeline import run_fit
from faceverify.verifier.verifier import Verifier

logger = logging.getLogger(__name__)


def fit_verifier(
    image_directory: StrPath,
    output_directory: StrPath,
    *,
    far: float = 0.01,
    model: str | tuple[StrPath, StrPath] = "compact",
    calibrate_only: bool = False,
    epochs: float | None = None,
    identities: StrPath | None = None,
    blob: str | None = None,
    mean: float | Sequence[float] | None = None,
    scale: float | None = None,
    rgb: bool | None = None,
    align: bool | None = None,
    detector: str | None = None,
    landmark_model: StrPath | None = None,
    seed: int = 0,
    report: bool = True,
    device: str | None = None,
) -> Verifier:
    """Fit and calibrate a verifier as `faceverify fit` does, write its directory, and load it.

    The summary that the command prints is logged at the level INFO.

    Parameters
    ----------
    image_directory : path
        Has one subdirectory per identity.
    output_directory : path
        Must be absent, empty, or an earlier fit to `image_directory`.
    far : float
        The verifier's default false-accept rate.
    model : {"compact", "scratch", "siamese"} or (path, path)
        The initial model: the packaged one, a new one trained with or without labels, or a deploy prototxt and its
        caffemodel.
    calibrate_only, epochs, identities, blob, mean, scale, rgb, align, detector, landmark_model, seed, device
        The command's options of the same names. None leaves a setting as the model's files state it.
    report : bool
        Write report.html, which shows faces.

    Returns
    -------
    Verifier

    Raises
    ------
    InputError
        If an argument is invalid, there are too few usable images, or `output_directory` cannot be replaced.
    """
    if not isinstance(model, str) and not (isinstance(model, Sequence) and len(model) == 2):
        raise InputError(f"model must be a name or a pair (deploy prototxt, caffemodel), not {model!r}")
    initial_model = model if isinstance(model, str) else NetFiles(Path(model[0]), Path(model[1]))
    channel_means = None if mean is None else tuple(np.ravel([mean] * 3 if np.isscalar(mean) else mean).tolist())
    settings = {"mean": channel_means, "scale": scale, "rgb": rgb, "align": align, "detector": detector}
    if (align or landmark_model) and not detector:
        settings["detector"] = "landmarks"
    config = FitConfig(
        far=far,
        initial_model=initial_model,
        calibrate_only=calibrate_only,
        epochs=epochs,
        identity_list=Path(identities) if identities else None,
        model_options=ModelOptions(
            overrides={name: value for name, value in settings.items() if value is not None},
            blobs=(blob,) if blob else (),
            landmark_model=Path(landmark_model) if landmark_model else None,
        ),
        seed=seed,
        report=report,
        device=device,
    )
    net_files = initial_model if isinstance(initial_model, NetFiles) else ()
    input_paths = [path for path in (image_directory, identities, landmark_model, *net_files) if path]
    with guard_outputs(input_paths, [output_directory]):
        logger.info(run_fit(Path(image_directory), Path(output_directory), config).format_summary())
    return Verifier.load(output_directory, device)
