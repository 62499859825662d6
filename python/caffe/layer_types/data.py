"""The layers that read files: Data (LMDB, LevelDB), ImageData (image lists) and HDF5Data."""

import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from caffe.errors import CaffeError, add_error_location
from caffe.formats.binary import open_hdf5
from caffe.formats.database import open_database, read_notes
from caffe.formats.images import decode_record, read_image
from caffe.formats.lists import read_file_list, read_image_list
from caffe.formats.upgrade import TRANSFORM_FIELDS
from caffe.layer_types.base import Pass, Shapes, Tensors, register, require
from caffe.layer_types.prefetching import Batch, PrefetchingDataLayer, create_rng
from caffe.layer_types.transform import Transform, require_equal_shapes
from caffe.layer_types.validation import require_field, require_positive
from caffe.proto import caffe_pb2 as pb
from caffe.system.log import logger
from caffe.system.parallel import count_available_cores, map_in_threads

Sample = tuple[np.ndarray, int]  # a CHW image and its label
Loader = Callable[[], Sample]
_Chunk = tuple[list[Loader], np.ndarray]  # samples, and the random numbers that select their crops

CACHE_BYTES = 512 << 20  # capacity of each ImageData layer's cache of decoded images
CHUNK_SIZE = 40  # samples per task of a decoding thread; each task has an overhead that holds the GIL
MAX_DECODE_THREADS = 16
UPLOAD_CHUNK_BYTES = 64 << 20
_CROP_KEY, _ORDER_KEY, _SKIP_KEY = range(3)  # select independent random streams


class ImageDataLayer(PrefetchingDataLayer):
    """Base class of the data layers that decode images and apply `transform_param`."""

    source: str
    _resident_images: Tensor | None = None  # the distinct images (NHWC), on the device

    def read_settings(self, settings: pb.DataParameter | pb.ImageDataParameter) -> None:
        require_field(settings, "source", settings.source, "a path")
        require_positive(settings, "batch_size")
        self.source = settings.source
        self.batch_size = settings.batch_size
        self.transform = Transform(self.spec.transform_param, self.training)
        for field in filter(settings.HasField, TRANSFORM_FIELDS):
            logger.warning(f"Layer {self.spec.name}: as in Caffe, {field} has an effect only inside transform_param.")

    def iterate_loaders(self, first_pass: Pass) -> Iterator[Loader]:
        """Yield one loading function per sample of this process, starting at `first_pass`."""
        raise NotImplementedError

    def load_first_sample(self) -> Sample:
        raise NotImplementedError

    @property
    def image_count(self) -> int:
        """The number of distinct images."""
        raise NotImplementedError

    def _iterate_distinct_samples(self) -> Iterator[Sample]:
        raise NotImplementedError

    def _iterate_resident_samples(self, first_pass: Pass) -> Iterator[tuple[int, int]]:
        """Yield the index among the distinct images, and the label, of each sample from `first_pass` on."""
        raise NotImplementedError

    def shapes(self, bottoms: Shapes) -> Shapes:
        image_shape = self.transform.get_output_shape(self.load_first_sample()[0].shape)
        return [(self.batch_size, *image_shape), (self.batch_size,)][: len(self.spec.top)]

    def load_onto_device(self, device: torch.device, max_bytes: float) -> int:
        """Upload all images to `device`, so that a batch is one gather operation with the same values as before.

        Return the number of bytes used. Return 0, and continue to stream, if the images exceed `max_bytes` or differ
        in shape or dtype, or if `mean_file` is set.
        """
        first_image, _ = self.load_first_sample()
        if self.transform.mean_image is not None or first_image.nbytes * self.image_count > max_bytes:
            return 0
        channel_count, height, width = first_image.shape
        dtype = torch.uint8 if first_image.dtype == np.uint8 else torch.float32
        images = torch.empty((self.image_count, height, width, channel_count), dtype=dtype, device=device)
        labels: list[int] = []
        chunk_size = max(1, UPLOAD_CHUNK_BYTES // first_image.nbytes)
        for chunk in itertools.batched(self._iterate_distinct_samples(), chunk_size, strict=False):
            if any((image.shape, image.dtype) != (first_image.shape, first_image.dtype) for image, _ in chunk):
                return 0
            pixels = torch.from_numpy(np.stack([image for image, _ in chunk])).to(device)
            images[len(labels) : len(labels) + len(chunk)] = pixels.permute(0, 2, 3, 1)
            labels += [label for _, label in chunk]
        self._resident_images, self._resident_labels = images, labels
        self._prefetcher = None
        return images.nbytes

    def iterate_batches(self, first_pass: Pass) -> Iterator[Batch]:
        """Yield the tops of `first_pass` and of every later pass.

        If the images are resident on the device, yield one row of (image index, label, top, left, mirror) per sample
        instead.
        """
        if self._resident_images is None:
            yield from self._stream_batches(first_pass)
            return
        image_size = np.array(self._resident_images.shape[1:3])
        samples = self._iterate_resident_samples(first_pass)
        for pass_index in itertools.count(first_pass.index):
            windows = self.transform.get_windows(image_size, self._draw_crop_numbers(first_pass, pass_index))
            yield [np.column_stack([np.fromiter(samples, (np.int64, 2), count=self.batch_size), windows])]

    def _fetch_batch(self, context: Pass) -> Tensors:
        batch = super()._fetch_batch(context)
        if self._resident_images is None:
            return batch
        (rows,) = batch
        return [self.transform.gather_crops(self._resident_images, rows[:, 0], rows[:, 2:]), rows[:, 1].float()]

    def _stream_batches(self, first_pass: Pass) -> Iterator[Batch]:
        thread_count = min(count_available_cores(), MAX_DECODE_THREADS)
        pool = ThreadPoolExecutor(thread_count, "decode")
        chunks = pool.map(self._load_chunk, self._iterate_chunks(first_pass), buffersize=thread_count + 2)
        for batch_chunks in itertools.batched(chunks, math.ceil(self.batch_size / CHUNK_SIZE), strict=False):
            crops, labels = zip(*batch_chunks, strict=True)
            require_equal_shapes({chunk.shape[1:] for chunk in crops})
            yield [np.concatenate(crops), np.concatenate(labels)]

    def _iterate_chunks(self, first_pass: Pass) -> Iterator[_Chunk]:
        """Yield the samples of `first_pass` and of every later pass. A chunk does not span two batches."""
        loaders = self.iterate_loaders(first_pass)
        for pass_index in itertools.count(first_pass.index):
            crop_numbers = self._draw_crop_numbers(first_pass, pass_index)
            for chunk_numbers in np.split(crop_numbers, range(CHUNK_SIZE, self.batch_size, CHUNK_SIZE)):
                yield list(itertools.islice(loaders, len(chunk_numbers))), chunk_numbers

    def _load_chunk(self, chunk: _Chunk) -> tuple[np.ndarray, np.ndarray]:
        loaders, crop_numbers = chunk
        images, labels = zip(*map(operator.call, loaders), strict=True)
        return self.transform.crop_images(images, crop_numbers), np.array(labels, np.float32)

    def _draw_crop_numbers(self, context: Pass, pass_index: int) -> np.ndarray:
        rng = create_rng(context, _CROP_KEY, pass_index)
        return rng.random((self.batch_size, context.world_size, 3))[:, context.rank]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        crops, labels = super().forward(bottoms, params, context)
        return [self.transform.normalize_batch(crops), labels][: len(self.spec.top)]


@register
class Data(ImageDataLayer):
    """Reads raw or encoded records from an LMDB or a LevelDB."""

    top_count_range = (1, 2)
    uses_random_sampling = False  # with replacement, instead of in key order; set by a solver's `# sampling: random`

    def setup(self) -> None:
        settings = self.spec.data_param
        self.read_settings(settings)
        if settings.rand_skip:
            logger.warning(f"Layer {self.spec.name}: as in Caffe 1.0, a Data layer's rand_skip has no effect.")
        self.database = open_database(settings.source)
        if (backend := settings.DB.Name(settings.backend)) != self.database.backend:
            problem = f"backend is {backend}" if settings.HasField("backend") else f"backend defaults to {backend}"
            raise CaffeError(
                f"{problem}, but {settings.source} has another type; set `backend: {self.database.backend}`"
            )
        self.data_notes = read_notes(self.database.path)
        transform = self.spec.transform_param
        self.is_color = True if transform.force_color else False if transform.force_gray else None

    def _decode_sample(self, record: tuple[bytes, bytes]) -> Sample:
        with add_error_location(self.database.path):
            image, datum = decode_record(*record, self.is_color)
        self._is_encoded = datum.encoded  # threads speed up decoding, but not the parsing of raw records
        return image, datum.label

    def load_first_sample(self) -> Sample:
        return self._decode_sample(next(self.database.iterate_records()))

    def _iterate_record_indices(self, first_pass: Pass) -> Iterator[int]:
        """Yield the indices of the records of this process, starting at `first_pass`."""
        record_count = len(self.database)
        if self.uses_random_sampling:
            for pass_index in itertools.count(first_pass.index):
                rng = create_rng(first_pass, _ORDER_KEY, pass_index)
                indices = rng.integers(record_count, size=(self.batch_size, first_pass.world_size))
                yield from indices[:, first_pass.rank].tolist()
        else:
            yield from (position % record_count for position in self.iterate_positions(first_pass))

    def iterate_loaders(self, first_pass: Pass) -> Iterator[Loader]:
        if self.uses_random_sampling:
            records = self.database.iterate_records_at(self._iterate_record_indices(first_pass))
        else:
            # A sequential scan needs only its first index. A new run needs no record count, which LevelDB lacks.
            start_index = next(self._iterate_record_indices(replace(first_pass, rank=0))) if first_pass.index else 0
            scans = map(self.database.iterate_records, itertools.chain([start_index], itertools.repeat(0)))
            all_records = itertools.chain.from_iterable(scans)
            records = itertools.islice(all_records, first_pass.rank, None, first_pass.world_size)
        return (partial(self._decode_sample, record) for record in records)

    @property
    def image_count(self) -> int:
        return len(self.database)

    def _iterate_distinct_samples(self) -> Iterator[Sample]:
        return (map_in_threads if self._is_encoded else map)(self._decode_sample, self.database.iterate_records())

    def _iterate_resident_samples(self, first_pass: Pass) -> Iterator[tuple[int, int]]:
        return ((index, self._resident_labels[index]) for index in self._iterate_record_indices(first_pass))


@register
class ImageData(ImageDataLayer):
    """Reads the images of a list file, and caches up to CACHE_BYTES of decoded images."""

    top_count_range = (2, 2)

    def setup(self) -> None:
        settings = self.settings = self.spec.image_data_param
        self.read_settings(settings)
        size = settings.new_height, settings.new_width
        require(all(size) or not any(size), f"(new_height, new_width) is {size}; expected both or neither to be set")
        self.entries = read_image_list(settings.source, settings.root_folder)
        require(self.entries, f"source {settings.source} lists no images; expected at least one")
        self.data_notes = read_notes(Path(settings.source).parent)
        self._cache: dict[str, np.ndarray] = {}
        self._free_cache_bytes = CACHE_BYTES
        self._cache_lock = threading.Lock()

    def _read_image(self, file: str) -> np.ndarray:
        settings = self.settings
        image = read_image(settings.root_folder + file, settings.is_color, settings.new_height, settings.new_width)
        return image.transpose(2, 0, 1)

    def _load_sample(self, entry: tuple[str, int]) -> Sample:
        file, label = entry
        if (image := self._cache.get(file)) is None:
            image = self._read_image(file)
            with self._cache_lock:
                # Nothing is evicted: the list is read cyclically, so the oldest image is the next one needed.
                if file not in self._cache and image.nbytes <= self._free_cache_bytes:
                    self._cache[file] = image
                    self._free_cache_bytes -= image.nbytes
        return image, label

    def load_first_sample(self) -> Sample:
        return self._load_sample(self.entries[0])

    def iterate_loaders(self, first_pass: Pass) -> Iterator[Loader]:
        return (partial(self._load_sample, entry) for entry in self._iterate_entries(first_pass))

    @cached_property
    def _image_indices(self) -> dict[str, int]:
        return {file: index for index, file in enumerate(dict(self.entries))}

    @property
    def image_count(self) -> int:
        return len(self._image_indices)

    def _iterate_distinct_samples(self) -> Iterator[Sample]:
        return map_in_threads(lambda entry: (self._read_image(entry[0]), entry[1]), dict(self.entries).items())

    def _iterate_resident_samples(self, first_pass: Pass) -> Iterator[tuple[int, int]]:
        return ((self._image_indices[file], label) for file, label in self._iterate_entries(first_pass))

    def _iterate_entries(self, first_pass: Pass) -> Iterator[tuple[str, int]]:
        """Yield the file and the label of each sample of this process, starting at `first_pass`."""
        entry_count = len(self.entries)
        skip_count = int(create_rng(first_pass, _SKIP_KEY).integers(self.settings.rand_skip or 1))
        positions = (position + skip_count for position in self.iterate_positions(first_pass))
        for epoch, epoch_positions in itertools.groupby(positions, lambda position: position // entry_count):
            rng = create_rng(first_pass, _ORDER_KEY, epoch)
            order = rng.permutation(entry_count) if self.settings.shuffle else range(entry_count)
            yield from (self.entries[order[position % entry_count]] for position in epoch_positions)


@register
class HDF5Data(PrefetchingDataLayer):
    """Reads each top from the HDF5 dataset of the same name. One file at a time is in memory."""

    top_count_range = (1, math.inf)

    def setup(self) -> None:
        settings = self.settings = self.spec.hdf5_data_param
        require(not self.spec.HasField("transform_param"), "HDF5Data does not support transform_param; remove it")
        require_field(settings, "source", settings.source, "the path of a text file that lists the HDF5 files")
        require_positive(settings, "batch_size")
        self.batch_size = settings.batch_size
        self.paths = read_file_list(settings.source)
        require(self.paths, f"source {settings.source} lists no files; expected at least one")
        shapes_by_file = [self._read_dataset_shapes(path) for path in self.paths]
        self.row_counts = np.array([shapes[0][0] for shapes in shapes_by_file])
        self.sample_shapes = [shape[1:] for shape in shapes_by_file[0]]
        for path, shapes in zip(self.paths, shapes_by_file, strict=True):
            actual = [shape[1:] for shape in shapes]
            require(actual == self.sample_shapes, f"{path} has sample shapes {actual}; expected {self.sample_shapes}")

    def _read_dataset_shapes(self, path: str) -> Shapes:
        with open_hdf5(path, "an HDF5 file") as file:
            for name in self.spec.top:
                require(name in file, f'{path} has no dataset "{name}"; it has {list(file)}')
                shape = getattr(file.get(name), "shape", None)
                require(shape, f'"{name}" in {path} has shape {shape}; expected a dataset with at least 1 axis')
                dtype = file[name].dtype
                require(dtype.kind in "biuf", f'dataset "{name}" of {path} has dtype {dtype}; expected a numeric dtype')
            shapes = [file[name].shape for name in self.spec.top]
        row_counts = {shape[0] for shape in shapes}
        require(len(row_counts) == 1, f"the datasets of {path} have shapes {shapes}; expected equal row counts")
        require(shapes[0][0], f"the datasets of {path} have 0 rows; expected at least 1")
        return shapes

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [(self.batch_size, *shape) for shape in self.sample_shapes]

    def _iterate_samples(self, first_pass: Pass) -> Iterator[tuple[int, int]]:
        """Yield the file index and the row index of each sample of this process, starting at `first_pass`."""
        sample_count = int(self.row_counts.sum())
        epoch_offsets = (divmod(position, sample_count) for position in self.iterate_positions(first_pass))
        for epoch, group in itertools.groupby(epoch_offsets, operator.itemgetter(0)):
            get_order = create_rng(first_pass, epoch).permutation if self.settings.shuffle else np.arange
            file_order = get_order(len(self.paths))
            file_indices = np.repeat(file_order, self.row_counts[file_order])
            row_indices = np.concatenate([get_order(count) for count in self.row_counts[file_order]])
            yield from ((file_indices[offset], row_indices[offset]) for _, offset in group)

    def iterate_batches(self, first_pass: Pass) -> Iterator[Batch]:
        loaded_index, arrays = None, []
        for samples in itertools.batched(self._iterate_samples(first_pass), self.batch_size, strict=False):
            parts = []
            for file_index, group in itertools.groupby(samples, operator.itemgetter(0)):
                if file_index != loaded_index:
                    with open_hdf5(self.paths[file_index], "an HDF5 file") as file:
                        arrays = [file[name][()] for name in self.spec.top]
                    loaded_index = file_index
                row_indices = [row_index for _, row_index in group]
                parts.append([array[row_indices] for array in arrays])
            yield [np.concatenate(top, dtype=np.float32) for top in zip(*parts, strict=True)]
