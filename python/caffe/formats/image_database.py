"""Converting image files to database records, and computing a database's mean image."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from caffe.errors import CaffeError, add_error_location
from caffe.formats.arrays import array_to_datum, fill_blob, read_blob
from caffe.formats.database import (
    Database,
    Record,
    create_database,
    iterate_chunks,
    open_database,
    require_new_database,
)
from caffe.formats.images import decode_record, read_image
from caffe.formats.lists import read_image_list
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import atomic_path
from caffe.system.log import logger
from caffe.system.output_guard import check_output
from caffe.system.parallel import map_in_threads

_BUFFER_SIZE = 64  # the number of full-size images in memory
_MAX_EXACT_SUM_LENGTH = 1 << 16  # float32 sums this many uint8 values without rounding


@dataclass(frozen=True, kw_only=True)
class ImageConverter:
    """A converter of image files to Datum records, with the options of `convert_imageset`."""

    root: str  # prepended to each file name verbatim, without a separator
    color: bool
    height: int
    width: int
    encoded: bool
    encode_type: str
    check_size: bool
    shuffle: bool

    def convert_list(self, list_path: str, database_path: str, backend: str) -> None:
        """Store the images that `list_path` lists in the new `backend` database `database_path`."""
        require_new_database(database_path)
        entries = read_image_list(list_path, self.root, skip_invalid=True)
        if not entries:
            raise CaffeError(f"{list_path} lists no images; expected lines such as `directory/image.jpg 7`")
        if self.shuffle:
            logger.info("Shuffling data")
            random.Random().shuffle(entries)
        logger.info(f"A total of {len(entries)} images.")
        skipped_count = len(entries)
        with create_database(database_path, backend) as write_records:
            for records in iterate_chunks(self._iterate_records(entries)):
                write_records(records)
                skipped_count -= len(records)
        if skipped_count:
            logger.warning(f"{skipped_count} of the {len(entries)} images could not be read, and were skipped.")

    def _iterate_records(self, entries: Iterable[tuple[str, int]]) -> Iterator[Record]:
        """Yield a record per (file name, label) in `entries`. As in Caffe, unreadable images are logged and skipped."""
        record_count = 0
        expected_shape = None
        for index, result in enumerate(map_in_threads(self._convert_entry, entries, _BUFFER_SIZE)):
            if isinstance(result, str):
                logger.error(f"Could not open or find file {result}")
                continue
            name, shape, datum = result
            expected_shape = expected_shape or shape
            if self.check_size and shape != expected_shape:
                raise CaffeError(f"{self.root}{name} has shape {shape}; expected {expected_shape} (the first image)")
            yield f"{index:08d}_{name}".encode(errors="surrogateescape"), datum
            record_count += 1
            if record_count % 1000 == 0:
                logger.info(f"Processed {record_count} files.")
        if not record_count:
            remedy = "" if self.root.endswith("/") else ". ROOTFOLDER is a string prefix: end it with /"
            raise CaffeError(f"none of the images could be read from {self.root!r}{remedy}")
        if record_count % 1000:
            logger.info(f"Processed {record_count} files.")

    def _convert_entry(self, entry: tuple[str, int]) -> tuple[str, tuple[int, ...], bytes] | str:
        """Return the file name, image shape and serialised Datum of `entry`, or an error message."""
        name, label = entry
        path = Path(self.root + name)
        try:
            image = read_image(path, self.color, self.height, self.width)
        except OSError as error:
            return f"{path}: {error.strerror}"
        except CaffeError as error:
            return str(error)
        if self.encoded or self.encode_type:
            datum = pb.Datum(data=self._encode_image(path, image), label=label, encoded=True)
        else:
            datum = array_to_datum(np.array(cv2.split(image)), label)  # faster than NumPy's transposition
            datum.encoded = False  # Caffe serialises the default value too
        return name, image.shape, datum.SerializeToString()

    def _encode_image(self, path: Path, image: np.ndarray) -> bytes:
        suffix = path.suffix.lower()
        image_format = self.encode_type.lower() or suffix
        if image_format == suffix and not self.height:  # as in Caffe, "jpg" without a dot re-encodes a JPEG
            return path.read_bytes()
        try:
            is_encoded, content = cv2.imencode(f".{image_format}", image)
        except cv2.error:
            is_encoded = False
        if not is_encoded:
            raise CaffeError(f'cannot encode {path} as "{image_format}"; set -encode_type to png or jpg')
        return content.tobytes()


def write_mean_image(database_path: str, output_path: str | None) -> None:
    """Log the channel means of `database_path`, and write its mean image to `output_path`, if set."""
    if output_path:
        check_output(output_path, _is_mean_file)
    mean = compute_mean_image(open_database(database_path))
    channels, height, width = mean.shape
    if output_path:
        logger.info(f"Write to {output_path}")
        blob = fill_blob(pb.BlobProto(num=1, channels=channels, height=height, width=width), mean)
        blob.ClearField("shape")  # existing scripts read a mean's shape from the four legacy fields
        with atomic_path(output_path) as temporary_path:
            temporary_path.write_bytes(blob.SerializeToString())
    logger.info(f"Number of channels: {channels}")
    for channel, value in enumerate(mean.mean(axis=(1, 2), dtype=float)):
        logger.info(f"mean_value channel [{channel}]: {value:g}")


def _is_mean_file(path: Path) -> bool:
    try:
        return path.is_file() and read_blob(path).size > 0
    except CaffeError:
        return False


def compute_mean_image(database: Database) -> np.ndarray:
    """Return the float32 (channels, height, width) mean of the records in `database`.

    As in Caffe, records are summed in order in float32. The sum is added to a float64 total every
    _MAX_EXACT_SUM_LENGTH records, so that uint8 values are summed without rounding.
    """
    first_record = next(database.iterate_records())
    with add_error_location(database.path):
        shape = _decode_pixels(first_record).shape
        total, partial_sum = np.zeros(shape), np.zeros(shape, np.float32)
        records = database.iterate_records()
        is_encoded = pb.Datum.FromString(first_record[1]).encoded  # threads speed up only image decoding
        images = map_in_threads(_decode_pixels, records, _BUFFER_SIZE) if is_encoded else map(_decode_pixels, records)
        for record_number, image in enumerate(images, 1):
            if image.shape != shape:
                raise CaffeError(
                    f"record {record_number} has shape {image.shape}; expected {shape}, as in record 1. "
                    "Build the database with -resize_height and -resize_width"
                )
            cv2.accumulate(image.reshape(1, -1), partial_sum.reshape(1, -1))  # three times as fast as NumPy's +=
            if record_number % _MAX_EXACT_SUM_LENGTH == 0:
                total += partial_sum
                partial_sum.fill(0)
            if record_number % 10000 == 0:
                logger.info(f"Processed {record_number} files.")
    if record_number % 10000:
        logger.info(f"Processed {record_number} files.")
    return ((total + partial_sum) / record_number).astype(np.float32)


def _decode_pixels(record: Record) -> np.ndarray:
    image, datum = decode_record(*record, color=None)
    return np.array(cv2.split(image.transpose(1, 2, 0))) if datum.encoded else image  # faster than NumPy's copy
