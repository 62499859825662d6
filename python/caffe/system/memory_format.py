"""The channels-last memory format, in which convolutions are fastest. It applies only to tensors with four axes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def allocate_batch(shape: Sequence[int], template: Tensor) -> Tensor:
    """Return an uninitialised channels-last tensor of `shape`, with the dtype and the device of `template`."""
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=template.dtype, device=template.device, memory_format=layout)
