"""Storage of the preprocessing settings with the LMDBs and the weights, so that inference matches training."""

import shutil
from dataclasses import replace
from pathlib import Path

from caffe.formats.caffemodel import read_data_notes
from caffe.formats.database import INITIAL_WEIGHTS_SEPARATOR, NOTES_FILE
from caffe.formats.prototxt import read_directive
from faceverify.config import PREPROCESSING_DIRECTIVE, SHIPPED_CASCADE, Preprocessing
from faceverify.errors import InputError
from faceverify.storage.hashing import compute_sha256
from faceverify.storage.output_directory import CASCADE_FILE_NAME

_NOTES_PREFIX = f"{PREPROCESSING_DIRECTIVE}: ".encode()
_SUPERVISION_PREFIX = b"\nsupervision: "
LABEL_FREE = "no identity labels"


def add_cascade_hash(preprocessing: Preprocessing, cascade: Path | None) -> Preprocessing:
    """Return `preprocessing` with the SHA-256 of `cascade`, or of the shipped cascade, if its detector is NPD."""
    cascade_hash = compute_sha256(cascade or SHIPPED_CASCADE) if preprocessing.detector == "npd" else None
    return replace(preprocessing, cascade=cascade_hash)


def store_preprocessing(
    preprocessing: Preprocessing, cascade: Path | None, directory: Path, databases: list[str]
) -> None:
    """Copy `cascade` to `directory`, and write each LMDB's notes, which `caffe train` embeds in every caffemodel."""
    shutil.copyfile(cascade or SHIPPED_CASCADE, directory / CASCADE_FILE_NAME)
    for name in databases:
        (directory / name / NOTES_FILE).write_bytes(encode_data_notes(preprocessing))


def encode_data_notes(preprocessing: Preprocessing, supervision: str = "") -> bytes:
    second_line = _SUPERVISION_PREFIX + supervision.encode(errors="replace") if supervision else b""
    return _NOTES_PREFIX + preprocessing.to_json().encode() + second_line + b"\n"


def read_supervision(weights: Path) -> str:
    """Return the supervision recorded for `weights` and their initial weights. Unrecorded runs count as supervised."""
    values = []
    for notes in read_data_notes(weights).split(INITIAL_WEIGHTS_SEPARATOR):
        value = notes.partition(_SUPERVISION_PREFIX)[2].decode(errors="replace").strip()
        values.append(value or "identity labels, for all that is known")
    return next((value for value in values if not value.startswith(LABEL_FREE)), values[0])


def read_preprocessing(deploy: Path, input_size: int, weights: Path | None = None) -> Preprocessing:
    """Return the preprocessing in the directive of `deploy`, or else the default for `input_size`.

    The notes in `weights` take precedence for face cropping. Mean, scale and channel order are the net's.
    To run a net, use `describe_model`, which rejects one whose mean and scale are unknown.
    """
    directive = read_directive(deploy, PREPROCESSING_DIRECTIVE)
    preprocessing = Preprocessing.for_input(input_size)
    if directive is not None:
        location = f'{deploy}: in the line "# {PREPROCESSING_DIRECTIVE}:"'
        preprocessing = parse_preprocessing(directive, input_size, location)
    if weights and has_preprocessing_notes(weights):
        line = read_data_notes(weights).removeprefix(_NOTES_PREFIX).partition(b"\n")[0]
        recorded = parse_preprocessing(line, input_size, f"{weights}: in the notes of its LMDB")
        preprocessing = replace(recorded, mean=preprocessing.mean, scale=preprocessing.scale, rgb=preprocessing.rgb)
    return preprocessing


def has_preprocessing_notes(weights: Path) -> bool:
    return read_data_notes(weights).startswith(_NOTES_PREFIX)


def find_cascade(training_preprocessing: Preprocessing, deploy: Path) -> Path:
    """Return the cascade file with the hash in `training_preprocessing`: beside `deploy`, or the shipped one."""
    expected_hash = training_preprocessing.cascade
    if expected_hash is None:
        return SHIPPED_CASCADE
    for path in (deploy.with_name(CASCADE_FILE_NAME), deploy.with_name(SHIPPED_CASCADE.name), SHIPPED_CASCADE):
        if path.is_file() and compute_sha256(path) == expected_hash:
            return path
    reason = f"the net was trained on faces from another cascade than the shipped one (SHA-256 {expected_hash[:12]}...)"
    remedy = f"Copy that file beside {deploy}, or pass it to --cascade"
    raise InputError(f"{reason}; prepare_data copied it to {CASCADE_FILE_NAME}. {remedy}")


def parse_preprocessing(text: str | bytes, input_size: int, location: str) -> Preprocessing:
    """Parse the stored preprocessing of a net with this `input_size`. An InputError starts with `location`."""
    try:
        preprocessing = Preprocessing.from_json(text, input_size)
        if preprocessing.stored_size < input_size:
            raise InputError(f"stored_size {preprocessing.stored_size} is smaller than the net's input, {input_size}")
    except InputError as error:
        raise InputError(f"{location}, {error}") from None
    return preprocessing
