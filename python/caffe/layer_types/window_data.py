"""The WindowData layer of R-CNN (Girshick et al., 2014)."""

import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from caffe.errors import add_error_location
from caffe.formats.image_headers import MAX_BYTES
from caffe.formats.images import decode_image
from caffe.formats.window_file import read_window_file
from caffe.layer_types.base import Pass, Shapes, register, require
from caffe.layer_types.prefetching import Batch, PrefetchingDataLayer, create_rng
from caffe.layer_types.transform import Transform
from caffe.layer_types.validation import require_choice, require_field, require_positive, require_value_count
from caffe.system.input_files import read_input
from caffe.system.log import logger
from caffe.system.parallel import count_available_cores

CHANNEL_COUNT = 3  # Caffe decodes every image as BGR


@register
class WindowData(PrefetchingDataLayer):
    """Samples background and foreground windows with replacement, and warps each to `crop_size`."""

    top_count_range = (2, 2)

    def setup(self) -> None:
        settings = self.settings = self.spec.window_data_param
        transform = self.spec.transform_param
        require_field(settings, "source", settings.source, "the path of a window file")
        require_positive(settings, "batch_size")
        require_positive(transform, "crop_size")
        require_field(settings, "fg_fraction", 0 <= settings.fg_fraction <= 1, "a value in [0, 1]")
        require_field(settings, "context_pad", 2 * settings.context_pad < transform.crop_size, "below crop_size / 2")
        require_choice("crop_mode", settings.crop_mode, ("warp", "square"))
        if transform.HasField("scale"):
            logger.warning(f"Layer {self.spec.name}: as in Caffe, scale has an effect only inside window_data_param.")
        for field in filter(settings.HasField, ("mean_file", "mirror")):
            logger.warning(f"Layer {self.spec.name}: as in Caffe, {field} has an effect only inside transform_param.")
        self.batch_size = settings.batch_size
        self._crop_size = transform.crop_size
        self._mean = self._read_mean()
        self._windows = read_window_file(settings.source)
        self._group_windows()
        self._read_file = functools.cache(_read_image_file) if settings.cache_images else _read_image_file

    def _read_mean(self) -> np.ndarray:
        """Return the mean of a crop, with shape (channels, crop_size, crop_size)."""
        transform = Transform(self.spec.transform_param, self.training)
        size = self._crop_size
        if transform.mean_image is None:
            require_value_count("mean_value", transform.mean_values, (1, CHANNEL_COUNT), "channel")
            return np.broadcast_to(transform.mean_values.numpy(), (CHANNEL_COUNT, size, size))
        shape = transform.mean_image.shape[-3:]
        offset = (shape[-1] - size) // 2 if shape else 0  # Caffe takes both offsets from the width
        is_valid = len(shape) == 3 and shape[0] == CHANNEL_COUNT and 0 <= offset <= shape[1] - size
        require(is_valid, f"mean_file has shape {shape}; expected {CHANNEL_COUNT} channels of at least {size}x{size}")
        return transform.mean_image.reshape(shape)[:, offset : offset + size, offset : offset + size]

    def _group_windows(self) -> None:
        """Set the indices of the background and the foreground windows, and the number of each in a batch."""
        settings = self.settings
        overlaps = self._windows.overlaps
        is_foreground = overlaps >= settings.fg_threshold
        self._labels = np.where(is_foreground, self._windows.labels, 0)
        min_label = self._labels[is_foreground].min(initial=1)
        require(min_label > 0, f"{settings.source} has a foreground window of class {min_label:g}; expected 1 or more")
        foreground_count = int(np.float32(self.batch_size) * np.float32(settings.fg_fraction))
        background = np.flatnonzero(~is_foreground & (overlaps < settings.bg_threshold))
        foreground = np.flatnonzero(is_foreground)
        self._groups = [(background, self.batch_size - foreground_count), (foreground, foreground_count)]
        conditions = f"below bg_threshold {settings.bg_threshold:g}", f"at least fg_threshold {settings.fg_threshold:g}"
        for (indices, count), condition in zip(self._groups, conditions, strict=True):
            require(len(indices) or not count, f"{settings.source} has no window whose overlap is {condition}")

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [(self.batch_size, *self._mean.shape), (self.batch_size,)]

    def iterate_batches(self, first_pass: Pass) -> Iterator[Batch]:
        pool = ThreadPoolExecutor(min(count_available_cores(), 16), "decode")
        for pass_index in itertools.count(first_pass.index):
            rng = create_rng(first_pass, pass_index, first_pass.rank)
            window_indices = np.concatenate([rng.choice(indices, count) for indices, count in self._groups])
            is_mirrored = (rng.random(self.batch_size) < 0.5) & self.spec.transform_param.mirror
            crops = np.zeros((self.batch_size, *self._mean.shape), np.float32)
            list(pool.map(self._load_window, window_indices, is_mirrored, crops))
            yield [crops, self._labels[window_indices]]

    def _load_window(self, window_index: int, is_mirrored: bool, crop: np.ndarray) -> None:
        """Write the normalized pixels of a window to `crop`. Context outside the image keeps the value 0."""
        path = self.settings.root_folder + self._windows.image_paths[self._windows.image_indices[window_index]]
        content = self._read_file(path)
        with add_error_location(path):
            image = decode_image(content, color=True)
            pixels, (left, top) = self._warp_window(image, self._windows.boxes[window_index], is_mirrored)
        region = np.s_[:, top : top + pixels.shape[0], left : left + pixels.shape[1]]
        crop[region] = (pixels.transpose(2, 0, 1) - self._mean[region]) * np.float32(self.settings.scale)

    def _warp_window(self, image: np.ndarray, box: np.ndarray, is_mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the resized part of `box`, with its context, that is inside `image`, and its (x, y) in the crop."""
        start, end = self._add_context(box)  # inclusive (x, y) corners
        image_size = np.array(image.shape[1::-1])
        clipped_start, clipped_end = np.maximum(start, 0), np.minimum(end, image_size - 1)
        problem = f"the window (x1, y1, x2, y2) is {tuple(box.tolist())}"
        require((clipped_start <= clipped_end).all(), f"{problem}; expected pixels inside {tuple(image_size.tolist())}")
        scales = np.float32(self._crop_size) / (end - start + 1).astype(np.float32)
        lengths = np.array([clipped_end - clipped_start + 1, clipped_start - start, end - clipped_end], np.float32)
        size, origin, end_padding = _round_half_away(lengths * scales)
        if is_mirrored:
            origin[0] = end_padding[0]
        origin = np.minimum(origin, self._crop_size - 1)
        size = np.clip(size, 1, self._crop_size - origin)
        pixels = image[clipped_start[1] : clipped_end[1] + 1, clipped_start[0] : clipped_end[0] + 1]
        pixels = cv2.resize(pixels, tuple(size.tolist()))
        return pixels[:, ::-1] if is_mirrored else pixels, origin

    def _add_context(self, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners of `box` after `crop_mode` and `context_pad`, in Caffe's float32 arithmetic."""
        start, end = box[:2], box[2:]
        is_square = self.settings.crop_mode == "square"
        if not (is_square or self.settings.context_pad):
            return start, end
        half_size = (end - start + 1).astype(np.float32) / 2
        center = start.astype(np.float32) + half_size
        context_scale = np.float32(self._crop_size) / np.float32(self._crop_size - 2 * self.settings.context_pad)
        half_size = (half_size.max() if is_square else half_size) * context_scale
        return _round_half_away(center - half_size), _round_half_away(center + half_size)


def _read_image_file(path: str) -> bytes:
    return read_input(path, MAX_BYTES, "an image")


def _round_half_away(values: np.ndarray) -> np.ndarray:
    """Return `values` rounded to integers as by C's `round`; NumPy rounds halves to even."""
    return np.trunc(values.astype(np.float64) + np.copysign(0.5, values)).astype(np.int64)
