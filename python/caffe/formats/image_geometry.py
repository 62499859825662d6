"""Resizing and cropping of (height, width, channels) arrays for `caffe.io`."""

from collections.abc import Sequence

import cv2
import numpy as np

Dims = Sequence[int] | np.ndarray


def resize_image(im: np.ndarray, new_dims: Dims, interp_order: int = 1) -> np.ndarray:
    """Return the image `im` resized to `new_dims`, as in pycaffe.

    With 1 or 3 channels the result matches scikit-image 0.15, which applies a Gaussian filter before downsampling.
    Any other channel count uses SciPy, which does not filter, and which aligns the centres of the corner pixels.

    Parameters
    ----------
    im : ndarray of shape (height, width, channels)
        The image.
    new_dims : sequence of int
        The output height and width.
    interp_order : int
        The interpolation order: 0 for nearest neighbour, 1 for linear, 3 for cubic.

    Returns
    -------
    ndarray of float32

    Raises
    ------
    ValueError
        If `im` is empty or does not have 3 axes, or `new_dims` is not positive.
    """
    height, width = map(int, new_dims[:2])
    if im.ndim != 3 or not im.size:
        raise ValueError(f"im has shape {im.shape}; expected a non-empty array of shape (height, width, channels)")
    if min(height, width) < 1:
        raise ValueError(f"new_dims is {(height, width)}; expected a positive height and width")
    if im.shape[:2] == (height, width):
        return im.astype(np.float32)
    if im.shape[2] not in (1, 3):
        return _resize_with_spline(im, height, width, interp_order, grid_mode=False).astype(np.float32)
    image = np.ascontiguousarray(im, np.float32)
    x_kernel = _create_antialiasing_kernel(im.shape[1] / width)
    y_kernel = _create_antialiasing_kernel(im.shape[0] / height)
    image = np.atleast_3d(cv2.sepFilter2D(image, -1, x_kernel, y_kernel, borderType=cv2.BORDER_REFLECT_101))
    if interp_order in (0, 1, 3):
        rows = _resample_rows(image, height, interp_order)
        columns = _resample_rows(np.ascontiguousarray(rows.swapaxes(0, 1)), width, interp_order)
        resized = np.ascontiguousarray(columns.swapaxes(0, 1))
    else:
        resized = _resize_with_spline(image, height, width, interp_order, grid_mode=True)
    return resized.clip(image.min(), image.max(), out=resized)


def _create_antialiasing_kernel(downscale_factor: float) -> np.ndarray:
    sigma = max(downscale_factor - 1, 0) / 2
    return cv2.getGaussianKernel(2 * int(4 * sigma + 0.5) + 1, sigma)


def _resample_rows(image: np.ndarray, row_count: int, order: int) -> np.ndarray:
    """Return `image` resampled to `row_count` rows, with interpolation of `order` 0, 1 or 3.

    `cv2.resize` is not used, because its border handling and cubic coefficients differ from scikit-image's.
    """
    coordinates = (np.arange(row_count) + 0.5) * (len(image) / row_count) - 0.5
    floor_indices = np.floor(coordinates).astype(int)
    t = (coordinates - floor_indices).astype(np.float32)[:, None, None]
    if order == 0:
        weights = {0: t < 0.5, 1: t >= 0.5}
    elif order == 1:
        weights = {0: 1 - t, 1: t}
    else:  # Catmull-Rom
        u = 1 - t
        weights = {-1: -t * u * u / 2, 0: u * (1 + t - 1.5 * t * t), 1: t * (1 + u - 1.5 * u * u), 2: -u * t * t / 2}
    padded_indices = np.pad(np.arange(len(image)), 2, "reflect")
    result = np.zeros((row_count, *image.shape[1:]), np.float32)
    for offset, weight in weights.items():
        result += weight * image[padded_indices[floor_indices + offset + 2]]
    return result


def _resize_with_spline(image: np.ndarray, height: int, width: int, order: int, grid_mode: bool) -> np.ndarray:
    from scipy import ndimage  # slow to import, and rarely needed

    factors = (height / image.shape[0], width / image.shape[1], 1)
    return ndimage.zoom(image, factors, order=order, mode="mirror", grid_mode=grid_mode)


def get_crop_windows(shape: Dims, crop_dims: Dims) -> list[tuple[slice, slice]]:
    """Return the top-left, top-right, bottom-left, bottom-right and centre windows of size `crop_dims` in `shape`."""
    height, width = crop_dims
    max_top, max_left = shape[0] - height, shape[1] - width
    if min(max_top, max_left) < 0:
        raise ValueError(f"cannot crop {height}x{width} pixels from an image of {shape[0]}x{shape[1]}")
    corners = [(0, 0), (0, max_left), (max_top, 0), (max_top, max_left), (max_top // 2, max_left // 2)]
    return [(slice(top, top + height), slice(left, left + width)) for top, left in corners]


def oversample(images: Sequence[np.ndarray] | np.ndarray, crop_dims: Dims) -> np.ndarray:
    """Return ten crops of size `crop_dims` from each of `images`: the corners, the centre, and their mirror images.

    Parameters
    ----------
    images : sequence of ndarray of shape (height, width, channels)
        The images.
    crop_dims : sequence of int
        The crop height and width.

    Returns
    -------
    ndarray of float32, of shape (10 * len(images), *crop_dims, channels)

    Raises
    ------
    ValueError
        If an image is smaller than `crop_dims`.
    """
    crops = [
        image[window][:, ::direction]
        for image in images
        for direction in (1, -1)
        for window in get_crop_windows(image.shape, crop_dims)
    ]
    return np.array(crops, np.float32)
