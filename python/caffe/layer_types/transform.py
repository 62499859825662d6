"""The `transform_param` of the data layers: cropping, mirroring, mean subtraction and scaling."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from caffe.blob import Shape
from caffe.errors import CaffeError
from caffe.formats.arrays import read_blob
from caffe.layer_types.base import require
from caffe.layer_types.validation import require_value_count
from caffe.proto import caffe_pb2 as pb


def require_equal_shapes(shapes: set[Shape]) -> None:
    """Raise CaffeError unless the `shapes` of the crops of one batch are all equal."""
    require(len(shapes) == 1, f"the images of one batch differ in shape: {sorted(shapes)}; resize or crop them")


class Transform:
    """Crops and mirrors uint8 pixels, and defers the floating-point operations to the device."""

    def __init__(self, settings: pb.TransformationParameter, training: bool) -> None:
        require(not (settings.mean_file and settings.mean_value), "set mean_file or mean_value, not both")
        require(not (settings.force_color and settings.force_gray), "set force_color or force_gray, not both")
        self.settings = settings
        self.training = training
        self.mean_image = read_blob(settings.mean_file) if settings.mean_file else None
        self.mean_values = torch.tensor(list(settings.mean_value) or [0.0]).view(-1, 1, 1)

    def get_output_shape(self, image_shape: Shape) -> Shape:
        """Validate the CHW `image_shape` against the settings, and return its shape after cropping."""
        channel_count, height, width = image_shape
        crop_size = self.settings.crop_size
        require(crop_size <= min(height, width), f"crop_size {crop_size} is larger than the {width}x{height} image")
        require_value_count("mean_value", self.mean_values, (1, channel_count), "channel")
        if self.mean_image is not None and self.mean_image.shape[-3:] != image_shape:
            problem = f"mean_file {self.settings.mean_file} has shape {self.mean_image.shape[-3:]}"
            raise CaffeError(f"{problem}; expected {image_shape}, the shape of the uncropped images")
        return (channel_count, crop_size, crop_size) if crop_size else image_shape

    def crop_images(self, images: Sequence[np.ndarray], uniform: np.ndarray) -> np.ndarray:
        """Return one batch of crops of the CHW `images`.

        `uniform` has shape (n, 3) and values in [0, 1), which select each crop's offsets and mirroring.
        """
        shapes = {self.get_output_shape(shape) for shape in {image.shape for image in images}}
        require_equal_shapes(shapes)
        _, height, width = shape = shapes.pop()
        is_uint8 = self.mean_image is None and all(image.dtype == np.uint8 for image in images)
        batch = np.empty((len(images), *shape), np.uint8 if is_uint8 else np.float32)
        windows = self.get_windows(np.array([image.shape[1:] for image in images]), uniform)
        for row, image, (top, left, is_mirrored) in zip(batch, images, windows.tolist(), strict=True):
            window = np.s_[..., top : top + height, left : left + width]
            row[...] = image[window] if self.mean_image is None else image[window] - self.mean_image[window]
            if is_mirrored:  # NumPy would copy single bytes
                lines = row.reshape(-1, width)
                cv2.flip(lines, 1, lines)
        return batch

    def get_windows(self, image_sizes: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Return one row of (top, left, is_mirrored) per crop.

        `image_sizes` holds the (height, width) of the images. `uniform` has shape (n, 3) and values in [0, 1), which
        select each crop's offsets and mirroring.
        """
        margins = image_sizes - (self.settings.crop_size or image_sizes)
        origins = uniform[:, :2] * (margins + 1) if self.training else np.broadcast_to(margins // 2, (len(uniform), 2))
        is_mirrored = (uniform[:, 2] < 0.5) & self.settings.mirror  # in TEST too, as in Caffe
        return np.column_stack([origins.astype(np.int64), is_mirrored])

    def gather_crops(self, images: Tensor, indices: Tensor, windows: Tensor) -> Tensor:
        """Return the crops `windows` of `images[indices]` (NHWC), as `crop_images` does, with one gather operation."""
        _, height, width = self.get_output_shape((images.shape[3], *images.shape[1:3]))
        top, left, is_mirrored = windows[:, :, None].unbind(1)
        rows, columns = (torch.arange(size, device=images.device) for size in (height, width))
        columns = left + torch.where(is_mirrored != 0, width - 1 - columns, columns)
        return images[indices[:, None, None], (top + rows)[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)

    def normalize_batch(self, batch: Tensor) -> Tensor:
        self.mean_values = self.mean_values.to(batch.device)
        return batch.to(torch.float32, copy=True).sub_(self.mean_values).mul_(self.settings.scale)
