"""Classification of windows in images, as in R-CNN (Girshick et al., 2014)."""

import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caffe.classifier import ImageNetwork
from caffe.formats.image_geometry import Dims, resize_image
from caffe.io import load_image
from caffe.system.atomic_write import StrPath


class Detector(ImageNetwork):
    """A classifier of image windows.

    Parameters
    ----------
    model_file, pretrained_file : str or Path
        The deploy prototxt and the caffemodel.
    mean, input_scale, raw_scale, channel_swap : optional
        Preprocessing settings; see `caffe.io.Transformer`.
    context_pad : int, optional
        The width, in input pixels, of the border of image context around every window.

    Raises
    ------
    ValueError
        If the net has no Input layer, or a setting does not match the input shape.
    """

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name = self.inputs[0]
        _, channels, height, width = self.blobs[name].shape
        if context_pad and not 0 < 2 * context_pad < min(height, width):
            raise ValueError(f"context_pad is {context_pad}; expected 0 <= 2 * context_pad < {min(height, width)}")
        self.context_pad = context_pad
        self.crop_dims = np.array([height, width, channels])
        # Context outside the image is filled with the color that preprocessing maps to zero.
        self.crop_mean = self.transformer.deprocess(name, np.zeros((channels, height, width), np.float32))

    def detect_windows(self, images_windows: Iterable[tuple[StrPath, Iterable[Dims]]]) -> list[dict[str, Any]]:
        """Classify windows of image files.

        Parameters
        ----------
        images_windows : iterable of (filename, windows)
            A window is (ymin, xmin, ymax, xmax).

        Returns
        -------
        list of dict
            The `filename`, `window` and `prediction` of every window.
        """
        detections = []
        for filename, image_windows in images_windows:
            image = load_image(filename)
            windows = list(image_windows)
            predictions = self._compute_scores(self.crop(image, window) for window in windows) if windows else ()
            detections += [
                {"window": window, "prediction": prediction, "filename": filename}
                for window, prediction in zip(windows, predictions, strict=True)
            ]
        return detections

    def detect_selective_search(self, image_fnames: Iterable[StrPath]) -> list[dict[str, Any]]:
        """Classify the selective-search windows of the image files `image_fnames`, and return the detections.

        The windows come from the package selective_search_ijcv_with_python, which requires MATLAB.
        """
        search = importlib.import_module("selective_search_ijcv_with_python")
        paths = [str(Path(name).absolute()) for name in image_fnames]
        return self.detect_windows(zip(paths, search.get_windows(paths, cmd="selective_search_rcnn"), strict=True))

    def crop(self, im: np.ndarray, window: Dims) -> np.ndarray:
        """Return the `window` of `im`. With `context_pad`, add the context and resize to the net's input size."""
        top, left, bottom, right = map(int, window)
        if not self.context_pad:
            return im[top:bottom, left:right]
        rows, target_rows = _compute_context_slices(top, bottom, im.shape[0], self.crop_dims[0], self.context_pad)
        columns, target_columns = _compute_context_slices(left, right, im.shape[1], self.crop_dims[1], self.context_pad)
        crop = self.crop_mean.copy()
        target = crop[target_rows, target_columns]
        target[...] = resize_image(im[rows, columns], target.shape[:2])
        return crop


def _compute_context_slices(start: int, end: int, image_size: int, crop_size: int, pad: int) -> tuple[slice, slice]:
    """Return the source slice in the image and the target slice in the crop, along one axis.

    The window from `start` to `end` is extended by `pad` crop pixels of context per side, and clipped to
    `image_size`. The crop has `crop_size` pixels.
    """
    half_length = (end - start + 1) / 2
    padded_half_length = crop_size / (crop_size - 2 * pad) * half_length
    start, stop = round(start + half_length - padded_half_length), round(start + half_length + padded_half_length)
    scale = crop_size / (stop - start + 1)
    offset = round(max(-start, 0) * scale)
    start, stop = (min(max(edge, 0), image_size) for edge in (start, stop))
    return slice(start, stop), slice(offset, offset + round((stop - start + 1) * scale))
