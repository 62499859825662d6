"""Winograd convolution for inference. Its use does not depend on the batch size, so neither does a sample's result.

float32 uses the compiled kernels, which transform both axes. Otherwise only the height is transformed, which halves the
multiplications: each transform is one matrix product, with six 1x3 convolutions between the two.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from caffe.blob import Shape
from caffe.cpu_kernels.convolution import is_winograd_profitable
from caffe.cpu_kernels.winograd_matrices import (
    FILTER_TRANSFORM,
    INPUT_TILE,
    INPUT_TRANSFORM,
    OUTPUT_TILE,
    OUTPUT_TRANSFORM,
)
from caffe.inference import onednn
from caffe.inference.ops import Kernel
from caffe.layer_types.convolution import SAME_SIZE_WINDOW, Window
from caffe.system.cpu_features import has_cpu_feature

# Below these sizes, the transforms, the extra calls and the doubled weight reads cancel the saving.
MIN_CHANNELS, MIN_PIXELS, MIN_MACS = 128, 100, 2e8


def supports_tiles(weight_shape: Shape, window: Window, shape: Shape, dtype: torch.dtype) -> bool:
    """Return whether `create_tile_convolution` applies to `weight_shape`, `window`, the bottom `shape` and `dtype`."""
    is_supported = (window, dtype) == (SAME_SIZE_WINDOW, torch.float32)
    return is_supported and is_winograd_profitable((min(shape[0], 1), *shape[1:]), weight_shape)


def create_tile_convolution(weights: Tensor, bias: Tensor) -> Kernel:
    from caffe.cpu_kernels.winograd import convolve, transform_filters  # imports numba

    return functools.partial(convolve, filters=transform_filters(weights), bias=bias)


def is_row_convolution_profitable(weight_shape: Shape, window: Window, shape: Shape, dtype: torch.dtype) -> bool:
    """Return whether `create_row_convolution` beats direct convolution of a bottom of `shape` and `dtype`."""
    height, pixel_count = shape[2], math.prod(shape[2:])
    if dtype == torch.bfloat16 and has_cpu_feature("amx_tile"):  # AMX multiplies faster than the transforms run
        return False
    return (
        (weight_shape[2:], window) == ((3, 3), SAME_SIZE_WINDOW)
        and min(weight_shape[:2]) >= max(MIN_CHANNELS, 1.25 * height)  # a transform's cost grows with the height
        and height >= 2 * OUTPUT_TILE
        and pixel_count >= MIN_PIXELS
        and pixel_count * math.prod(weight_shape) >= MIN_MACS
    )


@functools.lru_cache(64)
def _build_transforms(height: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the input and output transform matrices, in `dtype`, for images with `height` rows.

    The input transform maps rows to (point, tile) pairs, and omits the columns of the zero padding. The output
    transform maps the pairs to output rows.
    """
    tile_count = math.ceil(height / OUTPUT_TILE)
    input_transform = np.zeros((INPUT_TILE, tile_count, OUTPUT_TILE * tile_count + 2))
    output_transform = np.zeros((OUTPUT_TILE * tile_count, INPUT_TILE, tile_count))
    for tile in range(tile_count):
        input_transform[:, tile, OUTPUT_TILE * tile : OUTPUT_TILE * tile + INPUT_TILE] = INPUT_TRANSFORM
        output_transform[OUTPUT_TILE * tile : OUTPUT_TILE * (tile + 1), :, tile] = OUTPUT_TRANSFORM
    return (
        torch.tensor(input_transform[:, :, 1 : height + 1].reshape(INPUT_TILE * tile_count, -1), dtype=dtype),
        torch.tensor(output_transform[:height].reshape(height, -1), dtype=dtype),
    )


def create_row_convolution(weights: Tensor, bias: Tensor, dtype: torch.dtype) -> Kernel:
    """Return a Winograd convolution kernel for the float32 `weights` and `bias`.

    The kernel accepts bottoms of `dtype` in any memory layout.
    """
    weight_transform = torch.tensor(FILTER_TRANSFORM, dtype=torch.float32)
    # The output transform maps these per-point factors of the bias to 1 in every row.
    bias_factors = np.linalg.pinv(OUTPUT_TRANSFORM).sum(axis=1)
    filters = torch.tensordot(weight_transform, weights.permute(2, 0, 3, 1), 1).to(dtype)
    filters = filters[:, :, None].permute(0, 1, 4, 2, 3)
    kernels = [
        onednn.create_convolution(point_filter, (bias * factor).to(dtype), Window(pad=(0, 1)))
        for point_filter, factor in zip(filters, bias_factors.tolist(), strict=True)
    ]

    def convolve(bottom: Tensor) -> Tensor:
        batch_size, channels, height, width = bottom.shape
        input_transform, output_transform = _build_transforms(height, dtype)
        rows = bottom.permute(2, 0, 3, 1).reshape(height, -1)  # a view if the previous layer was also Winograd
        tiles = onednn.compute_inner_product(input_transform, rows.T).view(INPUT_TILE, 1, -1, width, channels)
        products = [kernel(tile.permute(0, 3, 1, 2)) for kernel, tile in zip(kernels, tiles, strict=True)]
        stacked = torch.stack([product.permute(0, 2, 3, 1) for product in products])
        top = onednn.compute_inner_product(output_transform, stacked.view(len(input_transform), -1).T)
        return top.view(height, batch_size, width, -1).permute(1, 3, 0, 2)

    return convolve
