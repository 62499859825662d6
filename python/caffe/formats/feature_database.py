"""The databases that `extract_features` writes: one float Datum per sample, keyed by its ten-digit index."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack

import numpy as np

from caffe.errors import CaffeError
from caffe.formats.arrays import array_to_datum, pad_to_four_axes
from caffe.formats.database import create_database, require_new_database
from caffe.system.log import logger

LOG_INTERVAL = 1000  # records


def write_feature_databases(
    batches: Iterable[Mapping[str, np.ndarray]], blobs_by_path: Mapping[str, str], backend: str
) -> None:
    """Create one `backend` database per path of `blobs_by_path`, with the samples of its blob in `batches`.

    If a batch fails, no database is created. Raises CaffeError if a path exists or a blob has more than four axes.
    """
    for path in blobs_by_path:
        require_new_database(path)
    record_counts = dict.fromkeys(blobs_by_path, 0)
    with ExitStack() as stack:
        writers = {path: stack.enter_context(create_database(path, backend)) for path in blobs_by_path}
        for batch in batches:
            for path, blob_name in blobs_by_path.items():
                datums = _serialize_samples(blob_name, batch[blob_name])
                writers[path]([(b"%010d" % index, datum) for index, datum in enumerate(datums, record_counts[path])])
                record_counts[path] += len(datums)
                if record_counts[path] % LOG_INTERVAL < len(datums):
                    _log_progress(blob_name, record_counts[path])
    for path, blob_name in blobs_by_path.items():
        _log_progress(blob_name, record_counts[path])


def _serialize_samples(blob_name: str, blob: np.ndarray) -> list[bytes]:
    if blob.ndim > 4:
        raise CaffeError(f'blob "{blob_name}" has shape {blob.shape}; expected at most 4 axes, as a Datum has 3')
    return [array_to_datum(sample).SerializeToString() for sample in blob.reshape(pad_to_four_axes(blob.shape))]


def _log_progress(blob_name: str, record_count: int) -> None:
    logger.info(f"Extracted features of {record_count} query images for feature blob {blob_name}")
